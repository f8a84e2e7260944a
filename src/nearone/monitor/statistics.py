"""What the monitor computes for each weight, inside the optimizer's own pass.

Positions are taken from the anchor z, the weights at the window's start. That keeps the numbers
small, and stays exact if something other than the optimizer moves the weights.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from nearone.arrays import Array, Namespace
from nearone.kernels.program import Totals
from nearone.rules import Decay, Update
from nearone.schedules import Coefficients

Terms = dict[str, Array]

_BASIC: Totals = {
    "gradient_square": "sum",  # first, where a card marks a skipped step
    "momentum_square": "sum",
    "update_square": "sum",
    "weighted_update_square": "sum",
    "gradient_from_start": "sum",
    "momentum_from_start": "sum",
    "max_gradient": "max",
    "min_v": "min",
}
_FULL: Totals = {
    "w_rise": "sum",
    "slack": "sum",
    "spread_before": "sum",
    "spread_after": "sum",
    "min_h": "min",
    "max_h": "max",
}
_REFERENCED: Totals = {"gradient_measure": "sum", "momentum_measure": "sum"}
_FULL_VECTORS = ("gradient_sum", "momentum_sum", "w", "falls", "fall_moment", "lowest", "highest")


@dataclass(frozen=True)
class Statistics:
    full: bool
    referenced: bool

    @property
    def vectors(self) -> tuple[str, ...]:
        return ("anchor", *_FULL_VECTORS * self.full, *("reference",) * self.referenced)

    @property
    def totals(self) -> Totals:
        return {
            **_BASIC,
            **(_FULL if self.full else {}),
            **(_REFERENCED if self.referenced else {}),
        }

    def observe(
        self,
        xp: Namespace,
        update: Update,
        decay: Decay,
        k: Coefficients,
        vectors: Mapping[str, Array],
    ) -> tuple[Terms, Terms]:
        g, (m, v, h, _) = update.gradient, update.moments
        y, delta = update.before - vectors["anchor"], update.after - update.before
        delta_square = delta * delta
        terms = {
            "gradient_square": g * g,
            "momentum_square": m * m,
            "update_square": delta_square,
            "weighted_update_square": h * delta_square,
            "gradient_from_start": g * y,
            "momentum_from_start": m * y,
            "max_gradient": abs(g),
            "min_v": math.inf if v is None else v,
        }
        if self.referenced:
            x = update.before - vectors["reference"]
            terms |= {"gradient_measure": g * x, "momentum_measure": m * x}
        if not self.full:
            return {}, terms
        stores, more = _whole_run(xp, update, decay, k, vectors, y)
        return stores, terms | more


def _whole_run(
    xp: Namespace,
    update: Update,
    decay: Decay,
    k: Coefficients,
    vectors: Mapping[str, Array],
    y: Array,
) -> tuple[Terms, Terms]:
    """What it takes to evaluate the measures and the sharp bound at any reference θ, afterwards.

    The sharp bound exceeds the measure by the squares that its derivation drops: ½ n (θ_k - θ)² for
    each fall n of w, and λ c h (θ_k - θ/2)² for decay. Their sum, the slack, is a quadratic in θ
    with the coefficients `falls` and `fall_moment`. Adding up the bound's own terms would subtract
    two numbers that grow as 1/α.
    """
    before, after, g, (m, _, h, _) = update
    moving = k.alpha > 0.0
    w = xp.where(moving, k.c / xp.where(moving, k.alpha, 1.0) * h, vectors["w"])
    fall = xp.maximum(vectors["w"] - w, 0.0)
    moment = fall * y
    slack = moment * y
    if decay == "decoupled":
        weight, doubled = xp.where(moving, 0.5 * k.weight_decay * k.c, 0.0) * h, y + before
        fall, moment = fall + weight, moment + weight * doubled
        slack = slack + weight * doubled * doubled
    stores = {
        "gradient_sum": vectors["gradient_sum"] + g,
        "momentum_sum": vectors["momentum_sum"] + m,
        "w": w,
        "falls": vectors["falls"] + fall,
        "fall_moment": vectors["fall_moment"] + moment,
        "lowest": xp.minimum(xp.minimum(before, after), vectors["lowest"]),
        "highest": xp.maximum(xp.maximum(before, after), vectors["highest"]),
    }
    y_after = after - vectors["anchor"]
    terms = {
        "w_rise": xp.maximum(w - vectors["w"], 0.0),
        "slack": slack,
        "spread_before": y * y,
        "spread_after": y_after * y_after,
        "min_h": h,
        "max_h": h,
    }
    return stores, terms
