"""The search for a learning rate, which `advise`, `critical_batch_size` and the study share.

A caller keeps a score for each rate that it has tried, and asks `next_rates` what to try next until
there is nothing left or its budget is spent. A score is a loss, or anything else that sorts with
the best first.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

Scores = Mapping[float, Any]


def next_rates(scores: Scores, factor: float, *, refine: bool = False) -> list[float]:
    """The rates to try next, at most one on each side of the best so far.

    On a side where nothing has been tried, go `factor` further. Otherwise that side is done, or
    with `refine` its gap is halved on a log scale.
    """
    best = best_rate(scores)
    rates = []
    for tried, beyond in zip(neighbours(scores, best), (best / factor, best * factor), strict=True):
        if tried is None:
            rates.append(beyond)
        elif refine:
            rates.append(math.sqrt(tried * best))
    return rates


def best_rate(scores: Scores) -> float:
    """The lowest rate wins a tie, so that a search moves down while every rate diverges."""
    return min(sorted(scores), key=scores.__getitem__)


def neighbours(rates: Collection[float], rate: float) -> tuple[float | None, float | None]:
    """The nearest of `rates` below `rate`, and the nearest above. None where there is none."""
    below = max((other for other in rates if other < rate), default=None)
    return below, min((other for other in rates if other > rate), default=None)
