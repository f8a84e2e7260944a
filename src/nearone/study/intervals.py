"""Intervals over seeds, and the verdicts that follow from them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nearone.tuning.student_t import critical_t

CONFIDENCE = 0.95
Verdict = Literal["better", "worse", "unclear"]


@dataclass(frozen=True)
class Interval:
    """An estimate with its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    """What a change did to a quantity of which less is better.

    Attributes:
        change: after ÷ before if `is_ratio`, else after - before. None if a run diverged.
        diverged: how many runs did, before and after.
    """

    before: Interval
    after: Interval
    change: Interval | None
    is_ratio: bool
    diverged: tuple[int, int]
    verdict: Verdict


def mean_interval(values: Sequence[float]) -> Interval:
    """Student's interval for the mean. A diverged run, which counts as inf, makes all of it inf."""
    if not all(map(math.isfinite, values)):
        return Interval(math.inf, math.inf, math.inf)
    mean, count = float(np.mean(values)), len(values)
    half = critical_t(CONFIDENCE, count - 1) * float(np.std(values, ddof=1)) / math.sqrt(count)
    return Interval(mean, mean - half, mean + half)


def compare(before: Sequence[float], after: Sequence[float]) -> Comparison:
    """Seed by seed, since runs of one seed see the same samples."""
    means = mean_interval(before), mean_interval(after)
    lost = sum(map(math.isinf, before)), sum(map(math.isinf, after))
    if any(lost):
        decisive: dict[tuple[int, int], Verdict]
        decisive = {(len(before), 0): "better", (0, len(after)): "worse"}
        return Comparison(*means, None, False, lost, decisive.get(lost, "unclear"))
    # On a log scale, one run that is far worse than the rest does not hide that all are worse.
    is_ratio = min(*before, *after) > 0
    gaps = np.log(after) - np.log(before) if is_ratio else np.subtract(after, before)
    change = mean_interval(gaps.tolist())
    verdict: Verdict = "better" if change.high < 0 else "worse" if change.low > 0 else "unclear"
    if is_ratio:
        with np.errstate(over="ignore"):
            change = Interval(*np.exp([change.value, change.low, change.high]).tolist())
    return Comparison(*means, change, is_ratio, lost, verdict)
