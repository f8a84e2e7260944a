"""The curve K(b) = K_min (1 + b_crit / b), fitted to the steps that each batch size took.

The fit is by least squares in log K, as a run's length varies by a share of itself. For a given
b_crit the best K_min is a mean, so one scan over b_crit gives the fit and its interval.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nearone.tuning.student_t import critical_t

CONFIDENCE = 0.9
_MARGIN = 8  # octaves scanned beyond the measured sizes; knees further out all fit alike
_POINTS_PER_OCTAVE = 64
# Three or four points say little about their own scatter, so it is pooled with a typical one.
_TYPICAL_SCATTER, _TYPICAL_WEIGHT = 0.15, 4


@dataclass(frozen=True)
class Knee:
    """b_crit with its interval, and K_min. `low` is 0 and `high` is inf where it is open."""

    value: float
    low: float
    high: float
    fewest_steps: float

    def steps(self, batch_size: float) -> float:
        return self.fewest_steps * (1 + self.value / batch_size)


def fit_knee(points: Iterable[tuple[int, float]]) -> Knee:
    """From pairs of a batch size and its steps, at two or more sizes."""
    sizes, steps = np.array(list(points), dtype=float).T
    octaves = np.arange(
        math.log2(sizes.min()) - _MARGIN, math.log2(sizes.max()) + _MARGIN, 1 / _POINTS_PER_OCTAVE
    )
    knees = 2**octaves
    log_fewest = np.log(steps) - np.log1p(knees[:, None] / sizes)
    squares = len(sizes) * log_fewest.var(axis=1)
    best = squares.argmin()
    freedom = len(sizes) - 2 + _TYPICAL_WEIGHT
    variance = (squares[best] + _TYPICAL_WEIGHT * _TYPICAL_SCATTER**2) / freedom
    plausible = squares <= squares[best] + critical_t(CONFIDENCE, freedom) ** 2 * variance
    return Knee(
        value=float(knees[best]),
        low=0.0 if plausible[0] else float(knees[plausible].min()),
        high=math.inf if plausible[-1] else float(knees[plausible].max()),
        fewest_steps=math.exp(log_fewest[best].mean()),
    )
