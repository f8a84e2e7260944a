"""`Lab`: runs the experiments of a study."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from statistics import fmean

from nearone.study import procedures
from nearone.study.design import Design
from nearone.study.procedures import Outcome, Reference
from nearone.study.tuning import Tuned, tune_rates
from nearone.trials import Runner, Training, Trial
from nearone.workloads import Workload
from nearone.workloads.seeding import seeded

REFERENCE_STEPS_FACTOR, REFERENCE_BATCH_FACTOR = 8, 4


class Lab:
    """Runs trials from the same initial weights, and measures them against the same θ*.

    Seeds change only the batches, as in the paper's expectations. Finding θ*, tuning and the
    reported runs each have their own seeds, so that they are independent.
    """

    def __init__(self, workload: Workload, design: Design, runner: Runner) -> None:
        with seeded(design.start_seed, workload.device):
            start = workload.build()
        self.workload = replace(workload, model=lambda: start)
        self.design, self._runner = design, runner
        self._tuning_seeds = range(1, 1 + design.tuning_seeds)
        self._fresh_seeds = range(self._tuning_seeds.stop, self._tuning_seeds.stop + design.seeds)
        self._seconds: dict[tuple[bool, str], float] = {}

    @property
    def runs(self) -> int:
        """The distinct runs so far, cached ones and θ*'s included."""
        return len(self._seconds) + 1

    @property
    def seconds(self) -> float:
        """The process time of those runs, wherever and whenever they ran."""
        return sum(self._seconds.values()) + self.reference.seconds

    @cached_property
    def baseline(self) -> Tuned:
        """Adam under linear decay."""
        (tuned,) = self.tune([self.design.trial(schedule="linear")], "baseline")
        if math.isinf(tuned.losses[tuned.trial.lr]):
            raise ValueError(
                f"Adam diverges on {self.workload.name} at every rate from {min(tuned.losses):g} "
                f"to {max(tuned.losses):g}. Check that the loss and its gradient are finite."
            )
        return tuned

    @cached_property
    def reference(self) -> Reference:
        """The end of a longer and less noisy run of the baseline."""
        trial = self.baseline.trial
        trial = replace(
            trial,
            steps=REFERENCE_STEPS_FACTOR * trial.steps,
            batch_size=REFERENCE_BATCH_FACTOR * trial.batch_size,
        )
        (reference,) = self._runner.run(
            self.workload, [trial], procedures.find_reference, label="θ*"
        )
        if reference is None:
            raise ValueError(
                f"The run that finds θ* diverged: {trial.steps:,} steps at the rate {trial.lr:g}, "
                "which suited a shorter one. Give the study more steps, and check that the loss "
                "has a lower limit."
            )
        return reference

    def tune(self, trials: Sequence[Trial], label: str) -> list[Tuned]:
        """Each at its best rate for the training loss, which is the paper's f."""

        def losses_of(candidates: list[Trial]) -> list[float]:
            runs = self._run(candidates, self._tuning_seeds, procedures.score, f"{label}, tuning")
            return [fmean(run.training_loss for run in seeds) for seeds in runs]

        return tune_rates(trials, losses_of)

    def score(self, trials: Sequence[Trial], label: str) -> list[list[Outcome]]:
        """The losses of each trial on each fresh seed."""
        return self._run(trials, self._fresh_seeds, procedures.score, label)

    def observe(self, trials: Sequence[Trial], label: str) -> list[list[Outcome]]:
        """As `score`, with the measures."""
        return self._run(trials, self._fresh_seeds, self._observing, label)

    @cached_property
    def _observing(self) -> Callable[[Training], Outcome]:
        """Cached, because the runner recognises a procedure by its identity during a search."""
        return partial(
            procedures.observe,
            reference=self.reference.weights,
            full_gradients=self.design.full_gradients,
        )

    def _run(
        self,
        trials: Sequence[Trial],
        seeds: range,
        procedure: Callable[[Training], Outcome],
        label: str,
    ) -> list[list[Outcome]]:
        runs = [replace(trial, seed=seed) for trial in trials for seed in seeds]
        outcomes = self._runner.run(self.workload, runs, procedure, label=label)
        for run, outcome in zip(runs, outcomes, strict=True):
            self._seconds[procedure is procedures.score, repr(run)] = outcome.seconds
        return [outcomes[i : i + len(seeds)] for i in range(0, len(outcomes), len(seeds))]
