"""Tuning each method's learning rate, with the same number of trials for all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nearone.trials import Trial
from nearone.tuning.lr_search import best_rate, next_rates

_FIRST_RATES = [1e-4, 1e-3, 1e-2, 1e-1, 1.0]
_REFINEMENTS = 2
RATES_TRIED = len(_FIRST_RATES) + 2 * _REFINEMENTS


@dataclass(frozen=True)
class Tuned:
    """A trial at the best rate found, and the mean training loss at each rate tried, in order."""

    trial: Trial
    losses: dict[float, float]

    @property
    def at_edge(self) -> bool:
        """Whether a better rate may lie outside those tried."""
        return self.trial.lr in (min(self.losses), max(self.losses))


def tune_rates(
    trials: Sequence[Trial], losses_of: Callable[[list[Trial]], list[float]]
) -> list[Tuned]:
    """Try whole decades, then twice the two rates around the best. A round covers all `trials`."""
    tried: list[dict[float, float]] = [{} for _ in trials]
    for _ in range(1 + _REFINEMENTS):
        wanted = [
            (index, lr)
            for index, losses in enumerate(tried)
            for lr in (next_rates(losses, factor=10, refine=True) if losses else _FIRST_RATES)
        ]
        found = losses_of([replace(trials[index], lr=lr) for index, lr in wanted])
        for (index, lr), loss in zip(wanted, found, strict=True):
            tried[index][lr] = loss
    return [
        Tuned(replace(trial, lr=best_rate(losses)), dict(sorted(losses.items())))
        for trial, losses in zip(trials, tried, strict=True)
    ]
