"""`advise`: the learning rate for a run, from probes that together cost no more than that run.

A probe is the run shortened, at one rate.

1. A coarse sweep, with probes 1/20 as long and a factor 4 apart, finds the order of magnitude.
2. A fine sweep, with probes 1/10 as long and a factor 2 apart, finds the best rate there.
3. A run of many epochs can overfit where its probes cannot. So probes on a tenth of the data, which
   make as many epochs as the run, may lower the rate.
4. Any budget that is left repeats the deciding probes on another seed.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch.utils.data import Subset

from nearone.trials import Result, Runner, Schedule, Trial, searching
from nearone.tuning.advice import Advice, Confidence
from nearone.tuning.lr_search import neighbours
from nearone.tuning.non_finite import require_a_finite_start
from nearone.tuning.probes import Prober, Sweep, rounded
from nearone.workloads.workload import Workload, check_count, check_workload

_COARSE_PER_RUN, _FINE_PER_RUN = 20, 10
# Longer runs prefer lower rates. Measured, a run's best is 0.5 to 1.2 times its fine sweep's.
_LENGTH_CORRECTION = 0.7
_MANY_EPOCHS = 4
_MIN_SAMPLES_TO_SPLIT = 100
_MIN_PROBE_STEPS = 20


def advise(
    workload: Workload,
    steps: int,
    batch_size: int,
    *,
    optimizer: str = "Adam",
    betas: tuple[float, float] | None = None,
    keywords: Mapping[str, Any] | None = None,
    schedule: Schedule = "linear",
    warmup: int = 0,
    start: float | None = None,
    seed: int = 0,
    runner: Runner | None = None,
) -> Advice:
    """The rate for a run of `steps` batches of `batch_size`, for at most that run's samples.

    Args:
        optimizer, betas, keywords, schedule, warmup: the rest of the run, as in `Trial`. They are
            not searched.
        start: the first rate to try; by default the optimizer's own. The search moves either way.
        seed: that of the first probes. Their repeats take the next.
        runner: where the probes run and are kept; by default here, and not on disk.
    """
    check_workload(workload)
    check_count("steps", steps, _COARSE_PER_RUN)
    run = Trial(
        lr=0.0,
        steps=steps,
        batch_size=batch_size,
        optimizer=optimizer,
        betas=betas,
        keywords=dict(keywords or {}),
        schedule=schedule,
        warmup=warmup,
        seed=seed,
    )
    start = run.optimizer_default("lr") if start is None else start
    if not 0 < start < math.inf:
        raise ValueError(f"start must be a rate above 0, got {start}.")
    require_a_finite_start(workload, run)
    with searching(runner) as runner:
        prober = Prober(replace(run, lr=start), runner)
        sweeps, deciding = _search(prober, workload)

    depends_on_rate = len({result.loss for result in deciding.results}) > 1
    low, high = _bracket(deciding) if depends_on_rate else (None, None)
    lr = rounded(_LENGTH_CORRECTION * deciding.mean_optimum()) if depends_on_rate else start
    doubts = list(_doubts(deciding, low, high, depends_on_rate))
    levels = {level for level, _ in doubts}
    notes = [text for _, text in doubts]
    if deciding is not sweeps[1]:
        notes.append(
            f"The run makes {_epochs(workload, run):.0f} epochs, so the rate is lowered against "
            "overfitting. Fewer steps or more regularisation may do better still."
        )
    if workload.validation is None:
        notes.append("There is no validation set, so overfitting goes unseen.")
    return Advice(
        trial=replace(run, lr=lr),
        low=low and rounded(_LENGTH_CORRECTION * low),
        high=high and rounded(_LENGTH_CORRECTION * high),
        confidence="low" if "low" in levels else "medium" if levels else "high",
        notes=tuple(notes),
        judged_on=workload.judged_on,
        samples_used=prober.spent * batch_size,
        sweeps=tuple(sweeps),
    )


def _search(prober: Prober, workload: Workload) -> tuple[list[Sweep], Sweep]:
    """All sweeps, and the one that decides the rate."""
    run = prober.run
    length = run.steps // _FINE_PER_RUN
    coarse = Sweep("Coarse sweep")
    prober.probe(coarse, workload, run.steps // _COARSE_PER_RUN, [run.lr * 4**k for k in range(3)])
    prober.widen(coarse, workload, 4, reserve=4 * length)
    _require_a_finite_loss(coarse.results)

    fine, centre = Sweep("Fine sweep"), coarse.optimum()
    prober.probe(fine, workload, length, [centre / 2, centre, centre * 2])
    prober.widen(fine, workload, 2)
    _require_a_finite_loss(fine.results)
    sweeps, deciding, probed = [coarse, fine], fine, workload

    if _may_overfit(workload, run) and prober.affords(2 * length):
        small, centre = Sweep("Sweep on a tenth of the data"), fine.optimum()
        subset = _tenth_of_the_data(workload, run.seed)
        prober.probe(small, subset, length, [centre / 3, centre])
        if small.best() < rounded(centre):
            prober.widen(small, subset, 3)
        elif prober.affords(length):  # this sweep can only lower the rate, so go no higher
            prober.probe(small, subset, length, [centre * 3])
        sweeps.append(small)
        if small.optimum() < rounded(centre) and math.isfinite(small.losses()[small.best()]):
            deciding, probed = small, subset

    below, above = neighbours(deciding.losses(), deciding.best())
    if below and above and prober.affords(3 * length):
        prober.probe(deciding, probed, length, [below, deciding.best(), above], repeat=1)
        prober.widen(deciding, probed, 2, repeat=1)
        if _common_length(repeats := deciding.of_seed(run.seed + 1)) is not None:
            _require_a_finite_loss(repeats)
    return sweeps, deciding


def _epochs(workload: Workload, run: Trial) -> float:
    return run.steps * run.batch_size / len(workload.dataset)


def _may_overfit(workload: Workload, run: Trial) -> bool:
    splits = workload.validation is not None and len(workload.dataset) >= _MIN_SAMPLES_TO_SPLIT
    return splits and _epochs(workload, run) > _MANY_EPOCHS


def _tenth_of_the_data(workload: Workload, seed: int) -> Workload:
    size = len(workload.dataset)
    chosen = np.random.default_rng(seed).choice(size, size // _FINE_PER_RUN, replace=False)
    return replace(workload, dataset=Subset(workload.dataset, chosen.tolist()))


def _require_a_finite_loss(results: list[Result]) -> None:
    if all(result.diverged for result in results):
        steps = _common_length(results)
        when = "" if steps is None else f" after {steps:,} steps, whatever its rate"
        raise ValueError(
            f"Every probe diverged{when}, down to a rate of "
            f"{min(result.trial.lr for result in results):g}. Look for what makes the loss NaN or "
            "infinite at times, such as a random mask or augmentation that leaves nothing."
        )


def _common_length(results: list[Result]) -> int | None:
    """The steps taken, if equal for all. Divergence at one step is not caused by the rate."""
    ends = {result.steps for result in results}
    return ends.pop() if len(ends) == 1 else None


def _bracket(sweep: Sweep) -> tuple[float | None, float | None]:
    """The nearest rates that are below and above every seed's best."""
    rates = {result.trial.lr for result in sweep.results}
    bests = [sweep.best(seed) for seed in sweep.seeds]
    return neighbours(rates, min(bests))[0], neighbours(rates, max(bests))[1]


def _doubts(
    sweep: Sweep, low: float | None, high: float | None, depends_on_rate: bool
) -> Iterator[tuple[Confidence, str]]:
    """Each reason to be less sure, with the confidence that it leaves."""
    if not depends_on_rate:
        yield "low", "Every rate gave the same loss, so this is the starting rate. Check the loss."
        return
    if low is None or high is None:
        side = "lower" if low is None else "higher"
        yield "low", f"The best probe is still at an edge. Search again with a {side} start."
    if sweep.steps < _MIN_PROBE_STEPS:
        yield "low", f"Probes of {sweep.steps} steps say little about a run."
    optima = [sweep.optimum(seed) for seed in sweep.seeds]
    if len(optima) == 1:
        yield "medium", "The probes ran on one seed only."
    elif (apart := max(optima) / min(optima)) > 1.5:
        yield "low" if apart > 3 else "medium", f"Two seeds differ by a factor {apart:.1f}."
    if any(r.diverged and r.trial.lr < sweep.best(r.trial.seed) for r in sweep.results):
        yield "low", "A probe diverged below the best rate. Look for a loss that is NaN at times."
    if any(r.diverged and r.trial.lr == high for r in sweep.results):
        yield "medium", f"A probe at {high:g} diverged. A warm-up or clipping may make this safer."
