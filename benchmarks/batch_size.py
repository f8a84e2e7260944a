"""`critical_batch_size` against a full sweep that retunes the rate at every batch size.

Finished trials are kept in runs/benchmark-trials, so an interrupted run resumes.
"""

import math
from dataclasses import replace
from statistics import fmean, geometric_mean

from benchmarks.timing import table, target
from nearone import critical_batch_size
from nearone.trials import Runner, Trial
from nearone.tuning.batch_size.fit import fit_knee
from nearone.tuning.batch_size.rate import evaluation_interval, rank, steps_to_target
from nearone.workloads import load_workload

# The target loss and the samples it is taken on. The method was designed on the first two alone.
CASES = {
    "digits-mlp": (0.15, 1024),
    "fashion-mlp": (0.5, 1024),
    "fashion-cnn": (0.55, 1024),
    "transformer": (2.35, 128),
}
SWEEP_SEEDS, SEARCH_SEEDS = range(100, 103), range(200, 205)
FIRST_SIZE, FIRST_RATE, SMALLEST = 32, 0.008, 2
SPAN = 8  # the sweep grows until it lies this factor past its own knee on either side


class Sweep:
    """Every power of two around the knee, at five or more rates a factor 2 apart, on each seed.

    It is given what a careful user would give it: each size's rates are centred on its neighbour's
    best, and a run stops at the target, or when it has outlasted the best of its size and seed.
    """

    def __init__(self, workload, template, runner):
        self.workload, self.template, self.runner = workload, template, runner
        self.best, self.samples_used, self.trials = {}, 0, 0
        (pilot,) = runner.run(workload, [template])  # not charged to the sweep
        self.add(FIRST_SIZE, FIRST_RATE, pilot.steps)
        self.add(FIRST_SIZE // 2, FIRST_RATE, 1.5 * self.steps(FIRST_SIZE))
        while True:
            knee, bottom, top = self.knee(), min(self.best), max(self.best)
            if bottom > max(knee.value / SPAN, SMALLEST):
                near, size = bottom, bottom // 2
            elif top < knee.value * SPAN and 2 * top <= len(workload.dataset):
                near, size = top, 2 * top
            else:
                break
            self.add(size, self.rate(near), self.steps(near) * knee.steps(size) / knee.steps(near))

    def add(self, size, centre, expected):
        trial = replace(
            self.template,
            batch_size=size,
            steps=math.ceil(4 * expected),
            eval_every=evaluation_interval(expected),
        )
        self.best[size] = [self.tune(replace(trial, lr=centre, seed=s)) for s in SWEEP_SEEDS]

    def tune(self, trial):
        results, waiting = {}, [0, -1, 1, -2, 2]
        while waiting:
            octave = waiting.pop(0)
            steps = min(
                [trial.steps, *(r.steps for r in results.values() if r.status == "reached")]
            )
            rival = replace(trial, lr=trial.lr * 2.0**octave, steps=steps)
            (results[octave],) = self.runner.run(self.workload, [rival])
            best = min(results, key=lambda k: rank(results[k]))
            waiting = waiting or [k for k in (best - 1, best + 1) if k not in results]
        self.samples_used += sum(result.samples_used for result in results.values())
        self.trials += len(results)
        return results[best]

    def points(self, seeds=SWEEP_SEEDS):
        winners = (r for results in self.best.values() for r in results if r.trial.seed in seeds)
        return [(r.trial.batch_size, k) for r in winners if (k := steps_to_target(r))]

    def knee(self, seeds=SWEEP_SEEDS):
        return fit_knee(self.points(seeds))

    def steps(self, size):
        return geometric_mean(steps for swept, steps in self.points() if swept == size)

    def rate(self, size):
        return sorted(result.trial.lr for result in self.best[size])[len(SWEEP_SEEDS) // 2]


def compare(name, runner):
    """The sweep, and a search on each fresh seed."""
    workload, (loss, samples) = load_workload(name), CASES[name]
    template = Trial(
        lr=FIRST_RATE,
        steps=4000,
        batch_size=FIRST_SIZE,
        seed=SWEEP_SEEDS[0],
        eval_every=8,
        eval_samples=samples,
        target_loss=loss,
    )
    sweep = Sweep(workload, template, runner)
    rows = (
        {
            "batch": size,
            "best rate": f"{sweep.rate(size):g}",
            "steps": round(sweep.steps(size)),
            "fitted": round(sweep.knee().steps(size)),
            "seeds that got there": sum(result.status == "reached" for result in sweep.best[size]),
        }
        for size in sorted(sweep.best)
    )
    table(f"{name} to {loss}: {sweep.trials} runs, {sweep.samples_used:,} samples", rows)
    return sweep, [
        critical_batch_size(workload, loss, seed=seed, eval_samples=samples, runner=runner)
        for seed in SEARCH_SEEDS
    ]


def main():
    runner = Runner(cache="runs/benchmark-trials", progress=False)
    rows, factors, shares, covered = [], [], [], []
    for name in CASES:
        sweep, searches = compare(name, runner)
        knee = sweep.knee()
        errors = [
            2 ** abs(math.log2(s.value / knee.value)) if s.value else math.inf for s in searches
        ]
        costs = [search.samples_used / sweep.samples_used for search in searches]
        covered += [bool(s.fit) and s.low <= knee.value <= s.high for s in searches]
        factors += errors
        shares += costs
        rows.append(
            {
                "workload": name,
                "sweep": f"{knee.value:.3g} ({knee.low:.3g} to {knee.high:.3g})",
                "its seeds alone": ", ".join(f"{sweep.knee([s]).value:.3g}" for s in SWEEP_SEEDS),
                "searches": ", ".join(f"{s.value:.3g}" if s.value else s.status for s in searches),
                "worst factor": max(errors),
                "mean share of samples": fmean(costs),
                "largest share": max(costs),
            }
        )
    table("Critical batch size: a full sweep against searches on fresh seeds", rows)
    target("factor from the sweep, worst search", max(factors), at_most=2)
    target("share of the sweep's samples, costliest search", max(shares), at_most=0.2)
    one_seed = fmean(shares) * len(SWEEP_SEEDS)
    target("share of a sweep on one seed only, mean search", one_seed, at_most=0.2)
    print(f"- searches within a factor 2: {sum(f <= 2 for f in factors)} of {len(factors)}")
    print(f"- 90% intervals that hold the sweep's value: {sum(covered)} of {len(covered)}")
