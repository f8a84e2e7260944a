"""`advise` against the default rate, a full grid and Optuna, all judged on seeds that none saw.

Finished trials are kept in runs/benchmark-trials, so a second run trains nothing.
"""

import math
from dataclasses import replace
from statistics import fmean, median, stdev

import optuna
from torch.utils.data import Subset

import nearone
from benchmarks.timing import table, target
from nearone.trials import Runner, Trial
from nearone.workloads import load_workload

# Name, steps, batch size, and whether the workload was looked at while the method was designed.
CASES = (
    ("transformer", 1000, 16, True),
    ("fashion-cnn", 1000, 64, False),
    ("fashion-mlp", 2000, 64, True),
    ("digits-mlp", 1000, 32, False),
    ("digits-logistic", 1000, 32, True),
    ("fashion-mlp/4000", 2000, 64, True),  # on that many samples, so that the run overfits
    ("fashion-mlp/1000", 2000, 64, True),
)
DEFAULT_LR = 1e-3
SEARCH_SEEDS, FRESH_SEEDS = (10, 20, 30), (101, 102, 103)
# Optuna chooses among the grid's rates, the default times 2^k, so that its studies can share runs.
OPTUNA_POWERS, OPTUNA_STUDIES, OPTUNA_TRIALS = (-3, 9), 25, 30


class Case:
    def __init__(self, name, steps, batch_size, runner):
        name, _, samples = name.partition("/")
        self.workload, self.runner = load_workload(name), runner
        if samples:
            few = Subset(self.workload.dataset, range(int(samples)))
            self.workload = replace(self.workload, dataset=few)
        self.run = Trial(lr=DEFAULT_LR, steps=steps, batch_size=batch_size, schedule="linear")

    def judged(self, lr):
        """The final loss of a whole run on each fresh seed."""
        trials = [replace(self.run, lr=lr, seed=seed) for seed in FRESH_SEEDS]
        return [result.loss for result in self.runner.run(self.workload, trials)]

    def grid(self):
        """The mean loss by power of two, from the default outward until both ends are worse."""
        losses, powers = {}, [0, 1]
        while powers:
            losses |= {k: fmean(self.judged(DEFAULT_LR * 2.0**k)) for k in powers}
            best = min(losses, key=losses.get)
            powers = [k for k in (best - 1, best + 1) if k not in losses]
        return losses

    def optuna_runs(self, sampler_seed, good_enough, curves):
        """The samples, in whole runs, after which TPE with pruning first holds a good enough rate.

        A pruned trial pays for the steps up to its pruning, and a repeated rate pays nothing.
        """
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(seed=sampler_seed, n_startup_trials=3),
            pruner=optuna.pruners.MedianPruner(n_startup_trials=1),
        )
        paid = {}
        for _ in range(OPTUNA_TRIALS):
            trial = study.ask()
            power = trial.suggest_int("power", *OPTUNA_POWERS)
            for step, loss in curves[power][1:]:
                paid[power] = max(paid.get(power, 0), step)
                trial.report(loss, step)
                if step < self.run.steps and trial.should_prune():
                    study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                    break
            else:
                study.tell(trial, loss)
                if good_enough(study.best_params["power"]):
                    return sum(paid.values()) / self.run.steps
        return math.inf

    def curves(self):
        """For Optuna: each rate's loss after every tenth of a run."""
        powers = range(OPTUNA_POWERS[0], OPTUNA_POWERS[1] + 1)
        watched = replace(self.run, eval_every=self.run.steps // 10)
        trials = [replace(watched, lr=DEFAULT_LR * 2.0**k) for k in powers]
        results = self.runner.run(self.workload, trials)
        return {k: result.curve for k, result in zip(powers, results, strict=True)}


def compare(case):
    grid, run = case.grid(), case.run
    best_power = min(grid, key=grid.get)
    default, best = case.judged(DEFAULT_LR), grid[best_power]
    noise = stdev(default)
    advices = [
        nearone.advise(case.workload, run.steps, run.batch_size, seed=seed, runner=case.runner)
        for seed in SEARCH_SEEDS
    ]
    losses = [fmean(case.judged(advice.lr)) for advice in advices]
    loss, gap = fmean(losses), fmean(default) - best
    error = stdev(case.judged(DEFAULT_LR * 2.0**best_power)) / math.sqrt(len(FRESH_SEEDS))

    def good_enough(power):
        """Doubt goes to Optuna: it gets a standard error, and beyond the grid, the grid's end."""
        return grid[min(max(power, min(grid)), max(grid))] <= max(loss, best) + error

    curves = case.curves()
    spent = max(advice.samples_used for advice in advices) / (run.steps * run.batch_size)
    peer = median(case.optuna_runs(seed, good_enough, curves) for seed in range(OPTUNA_STUDIES))
    return {
        "default": f"{fmean(default):.4f} ± {noise:.4f}",
        "grid's best": f"{best:.4f} at {DEFAULT_LR * 2.0**best_power:g}",
        "advised": f"{loss:.4f} at {', '.join(f'{advice.lr:g}' for advice in advices)}",
        "gap recovered": (fmean(default) - loss) / gap if gap else math.nan,
        "by the worst search": (fmean(default) - max(losses)) / gap if gap else math.nan,
        "worst over default, in seed deviations": (max(losses) - fmean(default)) / noise,
        "runs spent": spent,
        "Optuna's runs": peer,
    }


def main():
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    runner = Runner(cache="runs/benchmark-trials", progress=False)
    rows = [
        {"workload": name + ("" if seen else " (held out)"), "steps × batch": f"{steps} × {batch}"}
        | compare(Case(name, steps, batch, runner))
        for name, steps, batch, seen in CASES
    ]
    table("Validation loss under linear decay, mean of three fresh seeds", rows)
    for row in rows:
        name = row["workload"]
        if not math.isnan(row["gap recovered"]):  # there is no gap if the default is the best
            target(f"{name}: share of the gap recovered", row["gap recovered"], at_least=0.9)
        target(f"{name}: samples, in runs", row["runs spent"], at_most=1)
        excess = row["worst over default, in seed deviations"]
        target(f"{name}: worst loss above the default's, in seed deviations", excess, at_most=1)
        ratio = row["Optuna's runs"] / row["runs spent"]
        target(f"{name}: Optuna's samples over ours", ratio, at_least=2)
