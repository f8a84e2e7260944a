"""The learning rate that reaches a target loss soonest, at one batch size."""

import math
from dataclasses import dataclass, field, replace

from nearone.trials import Result, Runner, Trial
from nearone.tuning.lr_search import next_rates
from nearone.tuning.non_finite import explain_divergence
from nearone.workloads.workload import Workload

_EVALUATIONS = 16  # in a run of the expected length
_MAX_ROUNDS = 12  # halvings or doublings of the rate at one batch size


def steps_to_target(result: Result) -> float | None:
    """Where training took the loss below the target, interpolated between two evaluations."""
    target = result.trial.target_loss
    if result.status != "reached" or target is None or not result.steps:
        return None
    (start, above), (end, below) = result.curve[-2:]
    return max(start + (end - start) * (above - target) / (above - below), start + 1.0)


def lowest_loss(result: Result) -> float:
    return min(loss for _, loss in result.curve)


def evaluation_interval(expected_steps: float) -> int:
    """All sizes get equally many evaluations, as more would catch a noisy loss's dips sooner."""
    return max(round(expected_steps / _EVALUATIONS), 1)


def rank(result: Result) -> tuple[float, float, float]:
    """A sort key, best first: by steps to the target, then by lowest loss, then by rate."""
    steps = steps_to_target(result)
    return math.inf if steps is None else steps, lowest_loss(result), result.trial.lr


@dataclass
class RateTuner:
    """Tunes the rate for each batch size of one search.

    Attributes:
        results: of every trial, to count the samples used.
        fault: the latest explanation of why every rate diverged, if the data or the loss did it.
    """

    workload: Workload
    runner: Runner
    results: list[Result] = field(default_factory=list)
    fault: str | None = None

    def tune(self, trial: Trial) -> Result:
        """The best result from doubling or halving the trial's rate for as long as that helps."""
        results = self._run([trial])
        # A trial that ends before its first step would do so at any rate.
        for _ in range(_MAX_ROUNDS if results[0].steps else 0):
            if not (rates := next_rates({r.trial.lr: rank(r) for r in results}, factor=2)):
                break
            # A run that takes more steps than the best so far has lost, so it is stopped there.
            best = min(results, key=rank)
            steps = best.steps if best.status == "reached" else trial.steps
            results += self._run([replace(trial, lr=lr, steps=steps) for lr in rates])
        self.fault = explain_divergence(self.workload, results) or self.fault
        return min(results, key=rank)

    def _run(self, trials: list[Trial]) -> list[Result]:
        label = f"{self.workload.name}, batch {trials[0].batch_size}"
        results = self.runner.run(self.workload, trials, label=label)
        self.results += results
        return results
