"""The full level's totals over the whole run, and their value at any reference."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nearone import theory
from nearone.kernels.reductions import MAX, SUM
from nearone.monitor.buffers import ParameterBuffers
from nearone.monitor.step_table import StepTable


class Pair(NamedTuple):
    momentum: float
    gradient: float


class Evaluation(NamedTuple):
    """The run against one reference θ. The measures and the slack are totals, not means."""

    measures: Pair
    head: Pair
    """The part of `measures` from the first steps, which the theorems leave out."""
    slopes: Pair
    """How fast each total can grow as θ moves."""
    slack: float
    progress: float
    distance: float
    """An upper bound on D, from each weight's own extremes."""
    coordinate_square: float
    """D̃"""
    reference_norm: float
    dimension: int


@dataclass
class RunningSums:
    """Totals that depend on a reference are taken at the anchor."""

    steps: int = 0
    momentum: float = 0.0
    gradient: float = 0.0
    slack: float = 0.0
    step_term: float = 0.0
    head_momentum: float = 0.0
    head_gradient: float = 0.0
    B: float = 0.0
    M: float = 0.0
    v_min: float = math.inf
    idle_steps: int = 0
    """Steps at which some tensor had a gradient and a rate of 0."""
    moving: theory.Window = field(default_factory=theory.Window)
    """The sums over the steps with a rate above 0, for the general and the lean bound."""

    def add(self, table: StepTable) -> None:
        sums, k = table.totals, table.scalars
        self.steps += len(table.steps)
        self.momentum += float(sums["momentum_from_start"].sum())
        self.gradient += float(sums["gradient_from_start"].sum())
        self.slack += float(sums["slack"].sum())
        self.step_term += float(table.step_term.sum())
        # The bounds need ‖m‖ ≤ B, which missing gradients or an older state could break.
        squares = np.max([sums["gradient_square"], sums["momentum_square"]])
        self.B = float(np.maximum(self.B, np.sqrt(squares)))
        self.M = float(np.maximum(self.M, sums["max_gradient"].max(initial=0) ** 2))
        self.v_min = float(np.minimum(self.v_min, sums["min_v"].min()))
        self.idle_steps += int((table.active & ~table.moving).any(axis=1).sum())

        moving = table.moving & (table.by_tensor["min_h"] <= table.by_tensor["max_h"])  # not empty
        low, high = (table.w_over_h * table.by_tensor[name] for name in ("min_h", "max_h"))
        shrink = k.lr * np.maximum(k.decoupled_decay, 0.0)
        decay = shrink * high / np.maximum(1 - shrink, 0.0)
        moved = moving.any(axis=1)
        self.moving.add(
            beta1=np.clip(1 - k.gap1.max(axis=1, where=moving, initial=0), 0, 1)[moved],
            w_min=np.maximum(low.min(axis=1, where=moving, initial=np.inf), 0)[moved],
            w_max=high.max(axis=1, where=moving, initial=0)[moved],
            w_rise=sums["w_rise"][moved],
            decay=decay.max(axis=1, where=moving, initial=0)[moved],
        )

    def keep_head(self, buffers: ParameterBuffers) -> None:
        """Set the steps so far apart. The anchor must still be the origin."""
        self.head_momentum, self.head_gradient = self.momentum, self.gradient
        for own in buffers.by_position.values():
            for name in ("gradient_sum", "momentum_sum"):
                own[f"head_{name}"].copy_(own[name])

    def evaluate(
        self, buffers: ParameterBuffers, reference: Mapping[int, Tensor] | None
    ) -> Evaluation:
        """None stands for the current weights."""
        totals = buffers.reduce(_terms, _TERMS, reference)
        sums = SimpleNamespace(**{name: float(x.sum()) for name, x in totals.items()})
        return Evaluation(
            measures=Pair(self.momentum - sums.momentum, self.gradient - sums.gradient),
            head=Pair(
                self.head_momentum - sums.head_momentum, self.head_gradient - sums.head_gradient
            ),
            slopes=Pair(math.sqrt(sums.momentum_slope), math.sqrt(sums.gradient_slope)),
            slack=0.5 * float(np.maximum(self.slack + sums.slack, 0.0)),
            progress=0.5 * sums.progress,
            distance=math.sqrt(sums.reach),
            coordinate_square=float(totals["farthest"].max(initial=0)),
            reference_norm=math.sqrt(sums.reference),
            dimension=round(sums.dimension),
        )

    def move_anchor(self, buffers: ParameterBuffers, here: Evaluation) -> None:
        """Prepare for the anchor to move to the current weights, at which `here` was taken."""
        self.momentum, self.gradient = here.measures
        self.slack = 2 * here.slack
        for position in buffers.by_position:
            for x in buffers.slices(position):
                x.fall_moment.addcmul_(x.falls, x.anchor.to(x.falls.dtype) - x.weights)


_TERMS = {
    **dict.fromkeys(["momentum", "gradient", "head_momentum", "head_gradient"], SUM),
    **dict.fromkeys(["momentum_slope", "gradient_slope", "slack", "progress"], SUM),
    **dict.fromkeys(["reach", "reference", "dimension"], SUM),
    "farthest": MAX,
}


def _terms(x: SimpleNamespace) -> list[Tensor]:
    theta = x.reference.to(torch.promote_types(x.reference.dtype, x.w.dtype))
    from_anchor, from_origin = theta - x.anchor, theta - x.origin
    reach = torch.maximum(x.highest - theta, theta - x.lowest).square()
    return [
        x.momentum_sum * from_anchor,
        x.gradient_sum * from_anchor,
        x.head_momentum_sum * from_origin,
        x.head_gradient_sum * from_origin,
        x.momentum_sum.square(),
        x.gradient_sum.square(),
        (x.falls * from_anchor - 2 * x.fall_moment) * from_anchor,
        x.first_w * from_origin.square() - x.w * (x.weights - theta).square(),
        reach,
        theta.square(),
        theta.new_ones(()).expand_as(theta),
        reach,
    ]
