"""The search for a rate, with the same number of trials for every method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nearone.trials import Trial

_FIRST_DECADES = (-4.0, -3.0, -2.0, -1.0, 0.0)
_REFINEMENTS = 2
RATES_TRIED = len(_FIRST_DECADES) + 2 * _REFINEMENTS


@dataclass(frozen=True)
class Tuned:
    """A trial at the best rate found, and the mean training loss at each rate tried, in order."""

    trial: Trial
    losses: dict[float, float]

    @property
    def at_edge(self) -> bool:
        """Whether a better rate may lie outside those tried."""
        return self.trial.lr in (min(self.losses), max(self.losses))


def search(trials: Sequence[Trial], losses_of: Callable[[list[Trial]], list[float]]) -> list[Tuned]:
    """Try whole decades, then twice the two rates around the best. A round covers all `trials`."""
    tried: list[dict[float, float]] = [{} for _ in trials]
    for _ in range(1 + _REFINEMENTS):
        wanted = [(index, power) for index, seen in enumerate(tried) for power in _next(seen)]
        losses = losses_of([replace(trials[index], lr=10**power) for index, power in wanted])
        for (index, power), loss in zip(wanted, losses, strict=True):
            tried[index][power] = loss
    return [
        Tuned(replace(trial, lr=10 ** _best(seen)), {10**p: seen[p] for p in sorted(seen)})
        for trial, seen in zip(trials, tried, strict=True)
    ]


def _best(seen: dict[float, float]) -> float:
    """The lowest of equals, so that the search moves down if every rate diverges."""
    return min(sorted(seen), key=seen.__getitem__)


def _next(seen: dict[float, float]) -> Sequence[float]:
    """Halfway to each neighbour of the best; a decade further where it has none."""
    if not seen:
        return _FIRST_DECADES
    best = _best(seen)
    below = max((power for power in seen if power < best), default=best - 2)
    above = min((power for power in seen if power > best), default=best + 2)
    return (below + best) / 2, (best + above) / 2
