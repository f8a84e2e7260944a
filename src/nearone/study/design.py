"""`Design`: how large a study is."""

from dataclasses import dataclass, replace
from typing import Any

from nearone.trials import Trial
from nearone.workloads.workload import check_count

LARGE_BATCH_FACTOR = 8

_LEAST = {
    "steps": 4 * LARGE_BATCH_FACTOR,  # so that the large batch's shortened run has 4 steps
    "batch_size": 1,
    "seeds": 2,
    "tuning_seeds": 1,
    "full_gradients": 4,
    "samples": 1,
    "start_seed": 0,
}


@dataclass(frozen=True, kw_only=True)
class Design:
    """The size of a study.

    Args:
        steps: the steps of a run.
        batch_size: the samples in a batch, each drawn with replacement.
        seeds: the runs behind each interval. They differ in their batches.
        tuning_seeds: the runs at each rate of a search. No interval uses them.
        full_gradients: about how many steps of a run take ∇f. From `steps` on, all do.
        samples: the most samples in a loss or a ∇f. A larger data set gives a fixed subset.
        start_seed: chooses the initial weights, which all runs share.
    """

    steps: int = 600
    batch_size: int = 16
    seeds: int = 8
    tuning_seeds: int = 2
    full_gradients: int = 64
    samples: int = 4096
    start_seed: int = 0

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            check_count(name, getattr(self, name), least)

    def trial(self, **changes: Any) -> Trial:
        """Adam at a constant rate, unless changed. The rate is a placeholder until it is tuned."""
        trial = Trial(lr=1.0, steps=self.steps, batch_size=self.batch_size, sampling="independent")
        return replace(trial, eval_samples=self.samples, **changes)
