"""A summary of consecutive steps, from which the general and lean bounds follow."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from nearone.theory.five_terms import Floats, momentum_factors


@dataclass
class Window:
    """Sums over consecutive steps of θ ← (1 - αλ)θ - m/w, where w = c h/α for each weight.

    Every field is a plain number, so `Window(**dataclasses.asdict(window))` restores it.
    """

    steps: int = 0
    unweighted_steps: int = 0
    """Steps with no finite w: a zero learning rate, or a gradient that was not finite."""
    overshooting_steps: int = 0
    """Steps with αλ ≥ 1."""
    beta1_min: float = 1.0
    beta1_max: float = 0.0
    beta1_last: float = 0.0
    w_max_last: float = 0.0
    V: float = 0.0
    """The first w plus all its later rises, summed over the weights."""
    inverse_w_sum: float = 0.0
    decay_sum: float = 0.0
    t1_sum: float = 0.0
    """This and the next four add up the factors of the general bound's terms."""
    t2_sum: float = 0.0
    t3_sum: float = 0.0
    t4_sum: float = 0.0
    t5_sum: float = 0.0

    def add(
        self,
        *,
        beta1: ArrayLike,
        w_min: ArrayLike,
        w_max: ArrayLike,
        w_rise: ArrayLike,
        decay: ArrayLike,
    ) -> None:
        """Append steps, given as arrays with one entry a step.

        `w_min` and `w_max` are the extremes of w over the weights. `w_rise` is Σ max(w - previous
        w, 0), or Σ w at the window's first step. `decay` is λ c h⁺/(1 - αλ), or 0 without
        decoupled decay.

        Steps that training can produce but no bound covers are counted, not refused, so that
        recording never stops a run. The bounds then give the reason.
        """
        columns = [np.asarray(x, dtype=np.float64) for x in (beta1, w_min, w_max, w_rise, decay)]
        if any(column.ndim != 1 or column.shape != columns[0].shape for column in columns):
            shapes = ", ".join(str(column.shape) for column in columns)
            raise ValueError(f"Give 1-D arrays with one entry a step, got shapes {shapes}.")
        beta, low, high, rise, shrink = columns
        if not beta.size:
            return
        if not np.all((beta >= 0) & (beta <= 1)):
            raise ValueError(f"beta1 must lie in [0, 1], got {beta.min()} to {beta.max()}.")
        weighted = np.isfinite(low) & np.isfinite(high) & np.isfinite(rise)
        if np.any(weighted & ((low < 0) | (low > high) | (rise < 0))):
            raise ValueError("Every step needs 0 <= w_min <= w_max and w_rise >= 0.")

        self.steps += beta.size
        self.unweighted_steps += int(np.count_nonzero(~weighted))
        self.overshooting_steps += int(np.count_nonzero((shrink < 0) | ~np.isfinite(shrink)))
        self.beta1_min = min(self.beta1_min, float(beta.min()))
        self.beta1_max = max(self.beta1_max, float(beta.max()))
        self.beta1_last = float(beta[-1])
        self.w_max_last = _sum(high[-1])
        with np.errstate(all="ignore"):
            third, fourth, fifth = momentum_factors(beta, 1 - beta)
            self.V += _sum(rise)
            self.inverse_w_sum += _sum(1 / low)
            self.decay_sum += _sum(np.abs(shrink))
            self.t1_sum += _sum(np.sqrt(high / low) / beta)
            self.t2_sum += _sum(1 / (2 * beta * low))
            self.t3_sum += _sum(third)
            self.t4_sum += _sum(fourth)
            self.t5_sum += _sum(fifth)


def _sum(values: Floats) -> float:
    """The sum as a plain float, with +inf in place of NaN."""
    total = float(np.sum(values))
    return math.inf if math.isnan(total) else total
