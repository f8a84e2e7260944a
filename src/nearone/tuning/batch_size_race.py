"""Racing learning rates to a target loss, at one batch size."""

import math
from dataclasses import dataclass, field, replace

from nearone.trials import Result, Runner, Trial
from nearone.tuning.diagnosis import fault_behind
from nearone.workloads.workload import Workload

_EVALUATIONS = 16  # in a run of the expected length
_MOST_MOVES = 12  # halvings or doublings of the rate in one race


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
    """A noisy loss looked at more often dips below a target sooner, so all sizes get as many."""
    return max(round(expected_steps / _EVALUATIONS), 1)


def rank(result: Result) -> tuple[float, float, float]:
    """Sooner is better, then nearer. Rates that gain nothing at all tie, and the lower wins."""
    steps = steps_to_target(result)
    return math.inf if steps is None else steps, lowest_loss(result), result.trial.lr


@dataclass
class Racer:
    """Runs the races of one search, and keeps every result for the bill.

    `fault` says why every rate diverged in the last race where the data or the loss was to blame.
    """

    workload: Workload
    runner: Runner
    results: list[Result] = field(default_factory=list)
    fault: str | None = None

    def race(self, trial: Trial) -> Result:
        """The best result from doubling or halving the trial's rate for as long as that helps."""
        before = len(self.results)
        best = self._best_from(trial)
        self.fault = fault_behind(self.workload, self.results[before:]) or self.fault
        return best

    def _best_from(self, trial: Trial) -> Result:
        (best,) = self._run([trial])
        if not best.steps:  # decided before any step, so no rate can differ
            return best
        factors = [0.5, 2.0]
        for _ in range(_MOST_MOVES):
            # A rival that outlasts the leader has lost, so it is stopped there.
            steps = best.steps if best.status == "reached" else trial.steps
            rivals = [replace(trial, lr=best.trial.lr * factor, steps=steps) for factor in factors]
            winner = min(best, *self._run(rivals), key=rank)
            if winner is best:
                break
            best, factors = winner, [winner.trial.lr / best.trial.lr]
        return best

    def _run(self, trials: list[Trial]) -> list[Result]:
        label = f"{self.workload.name}, batch {trials[0].batch_size}"
        results = self.runner.run(self.workload, trials, label=label)
        self.results += results
        return results
