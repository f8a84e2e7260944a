"""What the monitor computes for each weight, inside the optimizer's own pass.

Weights are measured from the anchor, their value at the window's start. That keeps the numbers
small, and stays exact if something other than the optimizer moves the weights.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nearone.engine.stages import Observation, TracedStep
from nearone.kernels.reductions import MAX, MIN, SUM, Reduction
from nearone.rules import xp
from nearone.rules.xp import Array

Terms = dict[str, Array]


class Reported(NamedTuple):
    """The scalars of one step of one tensor. All are NaN if it had no gradient."""

    t: Array
    lr: Array
    gap1: Array
    gap2: Array
    c: Array
    decoupled_decay: Array
    gradient_scale: Array


_BASIC = {
    **dict.fromkeys(["gradient_square", "momentum_square", "update_square"], SUM),
    **dict.fromkeys(["weighted_update_square", "gradient_from_start", "momentum_from_start"], SUM),
    "max_gradient": MAX,
    "min_v": MIN,
}
_FULL = {
    **dict.fromkeys(["w_rise", "slack", "distance_before", "distance_after"], SUM),
    "min_h": MIN,
    "max_h": MAX,
}
_REFERENCED = {"gradient_measure": SUM, "momentum_measure": SUM}
_OF_THE_RULE = ("momentum", "weighted", "min_v")
_FULL_BUFFERS = ("gradient_sum", "momentum_sum", "w", "falls", "fall_moment", "lowest", "highest")


@dataclass(frozen=True)
class Statistics:
    full: bool
    referenced: bool
    knows_rule: bool = True
    """False for another library's optimizer, whose moments cannot be seen."""

    @property
    def buffers(self) -> tuple[str, ...]:
        return ("anchor", *_FULL_BUFFERS * self.full, *("reference",) * self.referenced)

    @property
    def reductions(self) -> Mapping[str, Reduction]:
        """The totals of each tensor, which follow the `Reported` scalars in its row of results."""
        totals = _BASIC | (_FULL if self.full else {}) | (_REFERENCED if self.referenced else {})
        return {
            k: x for k, x in totals.items() if self.knows_rule or not k.startswith(_OF_THE_RULE)
        }

    def observe(self, traced: TracedStep, buffers: Mapping[str, Array]) -> Observation:
        before, after, g, update, step, decay = traced
        m = g if update.m is None else update.m
        y, delta = before - buffers["anchor"], after - before
        delta_square = delta * delta
        stores: Terms = {}
        terms = {
            "gradient_square": g * g,
            "momentum_square": m * m,
            "update_square": delta_square,
            "weighted_update_square": update.h * delta_square,
            "gradient_from_start": g * y,
            "momentum_from_start": m * y,
            "max_gradient": abs(g),
            "min_v": update.v,
        }
        if self.referenced:
            x = before - buffers["reference"]
            terms |= {"gradient_measure": g * x, "momentum_measure": m * x}
        if self.full:
            stores, more = _whole_run(traced, buffers, m, y)
            terms |= more
        scalars = update.gap1, update.gap2, update.c, 0.0 if decay is None else decay
        reported = Reported(step.t, step.lr, *scalars, step.gradient_scale)
        return Observation(
            stores, reported, [(x, terms[name]) for name, x in self.reductions.items()]
        )


def _whole_run(
    traced: TracedStep, buffers: Mapping[str, Array], m: Array, y: Array
) -> tuple[Terms, Terms]:
    """What it takes to evaluate the measures and the sharp bound at any reference θ, afterwards.

    w = c h / lr is the inverse step size, so that a step is -m / w.

    The sharp bound exceeds the measure by the squares that its derivation
    drops: ½ n (θ_k - θ)² for each fall n of w, and λ c h (θ_k - θ/2)² for decay. Their sum, the
    slack, is a quadratic in θ with the coefficients `falls` and `fall_moment`. Adding up the
    bound's own terms would subtract two numbers that grow as 1/lr.
    """
    before, after, g, update, step, decay = traced
    moving, h = step.lr > 0.0, update.h
    w = xp.where(moving, update.c / xp.where(moving, step.lr, 1.0) * h, buffers["w"])
    fall = xp.maximum(0.0, buffers["w"] - w)
    moment = fall * y
    slack = moment * y
    if decay is not None:
        weight, doubled = xp.where(moving, 0.5 * decay * update.c, 0.0) * h, y + before
        fall, moment = fall + weight, moment + weight * doubled
        slack = slack + weight * doubled * doubled
    stores = {
        "gradient_sum": buffers["gradient_sum"] + g,
        "momentum_sum": buffers["momentum_sum"] + m,
        "w": w,
        "falls": buffers["falls"] + fall,
        "fall_moment": buffers["fall_moment"] + moment,
        "lowest": _lower(buffers["lowest"], _lower(before, after)),
        "highest": _higher(buffers["highest"], _higher(before, after)),
    }
    y_after = after - buffers["anchor"]
    terms = {
        "w_rise": xp.maximum(0.0, w - buffers["w"]),
        "slack": slack,
        "distance_before": y * y,
        "distance_after": y_after * y_after,
        "min_h": h,
        "max_h": h,
    }
    return stores, terms


# One instruction each, as they pass on only a NaN in `new`. A weight that is NaN stays so.
def _lower(old: Array, new: Array) -> Array:
    return xp.where(old < new, old, new)


def _higher(old: Array, new: Array) -> Array:
    return xp.where(old > new, old, new)
