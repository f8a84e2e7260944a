"""Muon's elementwise parts, and the settings of the matrix work that comes between them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from nearone.rules import xp
from nearone.rules.base import Buffer, Rule, State, Step, Update
from nearone.rules.xp import Array

Quintic = tuple[float, float, float]
"""The a, b and c of an iteration that takes each singular value x to a x + b x³ + c x⁵."""
Scaling = Literal["original", "match_rms_adamw", "rows"]

_ADAMW_RMS = 0.2  # about that of AdamW's update, over its rate
_ROUNDING_MARGIN = 1.03
_WIDEST_FIT = 0.01  # a quintic that is fitted more widely dips so near 0 that bf16 can flip signs


class Orthogonalization(NamedTuple):
    """How a matrix becomes Muon's direction."""

    quintics: tuple[Quintic, ...]
    eps: float
    """The least norm by which the matrix is divided."""
    scaling: Scaling
    """torch's two, or "rows", which gives every row the RMS of AdamW's update."""
    norm: Literal["frobenius", "schatten-4"] = "frobenius"
    """The second is closer to the largest singular value, so the others start out larger."""

    def factor(self, rows: int, columns: int) -> float:
        """What the result is multiplied by. Under "rows", each row has the norm 1 before that."""
        if self.scaling == "original":
            return math.sqrt(max(1, rows / columns))
        return _ADAMW_RMS * math.sqrt(columns if self.scaling == "rows" else max(rows, columns))


@dataclass(frozen=True)
class Muon(Rule):
    """Its update reads `step.direction`, which is the `lookahead` after orthogonalization."""

    scalars = ("momentum",)
    stores_step = False
    tiny_eps = 0.0

    orthogonalization: Orthogonalization
    nesterov: bool = True

    def state(self) -> Mapping[str, Buffer]:
        return {"momentum_buffer": Buffer(optional=True, is_momentum=True)}

    def lookahead(self, g: Array, state: State, step: Step) -> Array:
        """The new momentum or, with Nesterov's, what a second step on `g` would make of it."""
        kept = step.momentum * step.momentum if self.nesterov else step.momentum
        return xp.lerp(state["momentum_buffer"], g, 1.0 - kept)

    def update(self, g: Array, state: State, step: Step) -> Update:
        gap = 1.0 - step.momentum
        m = state["momentum_buffer"] = xp.lerp(state["momentum_buffer"], g, gap)
        return Update(step.lr * step.direction, m, gap1=gap)


@cache
def fitted_quintics(count: int) -> tuple[Quintic, ...]:
    """Each takes the singular values that the last one left as close to 1 as a quintic can.

    Three iterations serve those from 0.01 to 1, and each further one reaches 3 times lower.
    """
    low, high, quintics = 0.01 * 3.0 ** (3 - count), _ROUNDING_MARGIN, []
    for _ in range(count):
        (a, b, c), error = _closest_to_one(max(low, _WIDEST_FIT * high), high)
        quintics.append((a, b, c))
        low, high = a * low + b * low**3 + c * low**5, (1 + error) * _ROUNDING_MARGIN
    return tuple(quintics)


def _closest_to_one(low: float, high: float) -> tuple[Quintic, float]:
    """Remez's exchange: the best quintic errs equally at both ends and at its two turns."""
    x = np.linspace(low, high, 4)
    for _ in range(8):
        equations = np.stack([x, x**3, x**5, [1, -1, 1, -1]], axis=1)
        a, b, c, error = np.linalg.solve(equations, np.ones(4)).tolist()
        spread = math.sqrt(9 * b * b - 20 * a * c)
        x[1:3] = np.sqrt((np.array([-spread, spread]) - 3 * b) / (10 * c))
    return (a, b, c), error
