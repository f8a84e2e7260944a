"""Short runs at several rates, and where their losses put the best one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from statistics import geometric_mean

from nearone.trials import Result, Runner, Trial
from nearone.tuning.lr_search import best_rate, neighbours, next_rates
from nearone.tuning.non_finite import explain_divergence
from nearone.workloads import Workload


def rounded(lr: float) -> float:
    """Two digits: more would be noise, and would not paste well."""
    return float(f"{lr:.2g}")


@dataclass
class Sweep:
    """Shortened runs, with schedules shortened to match, that differ only in rate and seed.

    Attributes:
        purpose: its title in progress bars and reports.
        results: of every probe so far.
    """

    purpose: str
    results: list[Result] = field(default_factory=list)

    @property
    def steps(self) -> int:
        return self.results[0].trial.steps

    @property
    def seeds(self) -> list[int]:
        return sorted({result.trial.seed for result in self.results})

    def of_seed(self, seed: int | None = None) -> list[Result]:
        """The results on one seed, by default the first."""
        seed = self.seeds[0] if seed is None else seed
        return [result for result in self.results if result.trial.seed == seed]

    def losses(self, seed: int | None = None) -> dict[float, float]:
        """The loss at each rate on one seed, from the lowest rate up."""
        return dict(sorted((result.trial.lr, result.loss) for result in self.of_seed(seed)))

    def best(self, seed: int | None = None) -> float:
        return best_rate(self.losses(seed))

    def optimum(self, seed: int | None = None) -> float:
        """The lowest point of the parabola, over log rate, through the best and its neighbours."""
        losses, best = self.losses(seed), self.best(seed)
        below, above = neighbours(losses, best)
        if below is None or above is None:
            return best
        left, right = math.log(best / below), math.log(above / best)
        fall, rise = (losses[below] - losses[best]) / left, (losses[above] - losses[best]) / right
        # A parabola's slope is linear, and equals each secant's at the secant's middle. If the
        # higher rate diverged, the zero falls at the middle of the lower one, the safe side.
        share = fall / (fall + rise) if math.isfinite(fall) else 0.5
        return best * math.exp(share * (left + right) / 2 - left / 2)

    def mean_optimum(self) -> float:
        return geometric_mean(map(self.optimum, self.seeds))


@dataclass
class Prober:
    """Runs the probes for `run`, on a budget of as many steps as `run` has."""

    run: Trial
    runner: Runner
    spent: int = 0

    def affords(self, steps: int) -> bool:
        return self.spent + steps <= self.run.steps

    def probe(
        self, sweep: Sweep, workload: Workload, steps: int, rates: Iterable[float], repeat: int = 0
    ) -> None:
        """Add probes of `steps` steps to the sweep. `repeat` is added to the run's seed."""
        warmup = self.run.warmup * steps // self.run.steps
        short = replace(self.run, steps=steps, warmup=warmup, seed=self.run.seed + repeat)
        trials = [replace(short, lr=rounded(rate)) for rate in rates]
        label = f"{sweep.purpose} ({self.spent / self.run.steps:.0%} of the budget spent)"
        results = self.runner.run(workload, trials, label=label)
        sweep.results += results
        self.spent += sum(result.steps for result in results)
        if fault := explain_divergence(workload, sweep.of_seed(short.seed)):
            raise ValueError(fault)

    def widen(
        self, sweep: Sweep, workload: Workload, factor: float, reserve: int = 0, repeat: int = 0
    ) -> None:
        """While the best probe is at an edge, add one beyond it. `reserve` steps stay unspent."""
        seed = self.run.seed + repeat
        while self.affords(sweep.steps + reserve):
            # A probe that diverges at once costs no steps, so the budget alone may never end this.
            rates = [lr for lr in next_rates(sweep.losses(seed), factor) if 1e-12 < lr < 1e12]
            if not rates:
                return
            self.probe(sweep, workload, sweep.steps, rates, repeat)
