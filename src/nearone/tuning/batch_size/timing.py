"""The wall time of a training step on this machine.

The search's own trials are not timed, as they may be cached, remote or competing for cores.
"""

from dataclasses import replace
from itertools import pairwise
from statistics import median
from time import perf_counter

import torch
from torch import Tensor

from nearone.trials import Training, Trial
from nearone.trials.runner import run_trial
from nearone.workloads.workload import Workload

_MIN_STEPS, _MAX_STEPS = 4, 32


def time_steps(workload: Workload, trials: list[Trial]) -> tuple[list[float], int]:
    """The seconds of a step of each trial, on the caller's threads, and the samples that took."""
    largest = max((trial.batch_size for trial in trials), default=0)
    short = [
        replace(
            trial,
            lr=0.0,  # the same work, and it cannot diverge
            steps=min(max(largest // trial.batch_size, _MIN_STEPS), _MAX_STEPS),
            target_loss=None,
            eval_every=None,
            eval_samples=trial.batch_size,
        )
        for trial in trials
    ]
    seconds = [
        run_trial(workload, trial, _step_seconds, torch.get_num_threads()) for trial in short
    ]
    return seconds, sum(trial.steps * trial.batch_size for trial in short)


def _step_seconds(training: Training) -> float:
    """From the end of one step to the end of the next, which leaves out the first one's set-up."""
    ends = []

    def note(_: int, loss: Tensor) -> None:
        loss.item()  # waits for an accelerator
        ends.append(perf_counter())

    training.run(after_step=note)
    return median(later - earlier for earlier, later in pairwise(ends))
