"""`critical_batch_size`: the batch size past which a larger one saves few steps to a given loss."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from nearone.trials import Result, Runner, Trial, searching
from nearone.tuning.batch_size.fit import Knee
from nearone.tuning.batch_size.rate import RateTuner, lowest_loss, steps_to_target
from nearone.tuning.batch_size.result import BatchPoint, CriticalBatchSize, Status
from nearone.tuning.batch_size.search import FIRST_STEPS, Search
from nearone.tuning.batch_size.timing import time_steps
from nearone.tuning.non_finite import require_a_finite_start
from nearone.workloads.workload import Workload, check_count, check_workload


def critical_batch_size(
    workload: Workload,
    target_loss: float,
    *,
    optimizer: str = "Adam",
    betas: tuple[float, float] | None = None,
    keywords: Mapping[str, Any] | None = None,
    min_batch_size: int = 2,
    max_batch_size: int | None = None,
    max_steps: int = 8192,
    repeats: int = 1,
    seed: int = 0,
    eval_samples: int | None = 4096,
    runner: Runner | None = None,
) -> CriticalBatchSize:
    """b_crit in K(b) = K_min (1 + b_crit / b), for the steps K that a batch b takes to a loss.

    K is measured at a few sizes on both sides of b_crit, each at its own best constant rate.

    Args:
        target_loss: on the validation set if the workload has one. A lower target has a larger
            critical batch size.
        optimizer, betas, keywords: as in `Trial`. They are the same at every size.
        min_batch_size, max_batch_size: the sizes it may try. It never exceeds the data set.
        max_steps: the longest run it makes in search of a first success. That run's batch is a
            sixteenth of its steps.
        repeats: the seeds at each size, from `seed` on. More narrow the interval.
        eval_samples: the loss is taken on at most this many samples; None is all.
        runner: for a cache, parallel trials or silence.
    """
    check_workload(workload)
    if not isinstance(target_loss, Real) or not math.isfinite(target_loss):
        raise ValueError(f"target_loss must be a finite number; got {target_loss!r}.")
    check_count("max_steps", max_steps, FIRST_STEPS)
    check_count("repeats", repeats)
    largest = _largest_size(workload, min_batch_size, max_batch_size)
    template = Trial(
        lr=0.0,
        steps=max_steps,
        batch_size=min_batch_size,
        optimizer=optimizer,
        betas=betas,
        keywords=dict(keywords or {}),
        seed=seed,
        eval_every=1,
        eval_samples=eval_samples,
        target_loss=float(target_loss),
        rough_above_target=True,  # these trials are short, so evaluations are most of the time
    )
    require_a_finite_start(workload, template)
    with searching(runner) as runner:
        tuner = RateTuner(workload, runner)
        search = Search(tuner, template, min_batch_size, largest, repeats)
        first = search.reach_target()
        if steps_to_target(first):
            search.add_sizes(first)
    fit = search.fit()
    status, reason = _status_of(fit, search) if search.reached else _why_no_curve(first, tuner)
    curve, timed_samples = _timed_curve(search)
    return CriticalBatchSize(
        status=status,
        reason=reason,
        target_loss=float(target_loss),
        judged_on=workload.judged_on,
        curve=curve,
        missed=tuple(sorted(search.missed)),
        fit=fit,
        samples_used=timed_samples + sum(result.samples_used for result in tuner.results),
    )


def _largest_size(workload: Workload, smallest: int, most: int | None) -> int:
    check_count("min_batch_size", smallest)
    largest, limit = len(workload.dataset), "the size of the data set"
    if most is not None:
        check_count("max_batch_size", most)
        if most < largest:
            largest, limit = most, "max_batch_size"
    if largest < 4 * smallest:
        raise ValueError(
            f"A curve needs batch sizes a factor 4 apart, but min_batch_size is {smallest} and "
            f"{limit} is {largest}. Widen that range."
        )
    return largest


def _timed_curve(search: Search) -> tuple[tuple[BatchPoint, ...], int]:
    """The curve, and the samples spent on timing it."""
    sizes = sorted(search.reached)
    trials = [search.reached[size][0].trial for size in sizes]
    seconds, samples = time_steps(search.tuner.workload, trials)
    points = zip(sizes, map(search.rate, sizes), map(search.steps, sizes), seconds, strict=True)
    return tuple(BatchPoint(*point) for point in points), samples


def _why_no_curve(last: Result, tuner: RateTuner) -> tuple[Status, str]:
    start, lowest = last.curve[0][1], min(map(lowest_loss, tuner.results))
    if last.diverged and tuner.fault:
        raise ValueError(tuner.fault)
    if not last.steps and last.diverged:
        raise ValueError(
            "The loss is not finite before the first step. Check the model, the data and the loss."
        )
    if not last.steps:
        return (
            "already met",
            f"The loss is {start:.4g} before training. Choose a lower target_loss.",
        )
    return "unreached", (
        f"No rate got there in {last.trial.steps:,} steps of batch {last.trial.batch_size:,}. The "
        f"loss starts at {start:.4g}, and the lowest seen was {lowest:.4g}. "
        "Raise target_loss or max_steps."
    )


def _status_of(knee: Knee | None, search: Search) -> tuple[Status, str]:
    """A knee outside the measured sizes is an extrapolation, and is not given as a value."""
    bottom, top = min(search.reached), max(search.reached)
    if knee and bottom <= knee.value <= top:
        return "found", ""
    if knee and knee.value > top == search.largest:
        whole = top == len(search.tuner.workload.dataset)
        return "beyond", f"The steps still fall steeply at batch {top:,}, " + (
            "the whole data set: the knee lies beyond it, and any batch size uses its samples well."
            if whole
            else "the largest allowed. Raise max_batch_size to find the knee."
        )
    if knee and knee.value < bottom == search.smallest:
        return "below", (
            f"Batches above {bottom:,}, the smallest allowed, save few steps. "
            + ("Lower min_batch_size, or choose" if bottom > 1 else "Choose")
            + " a lower target_loss."
        )
    return "unresolved", search.tuner.fault or (
        "Too few batch sizes reached the target to place the knee. It may be at the edge of what "
        "this model can reach: raise target_loss, or repeats."
    )
