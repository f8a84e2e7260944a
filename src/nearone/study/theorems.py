"""Theorems 3.1 to 3.6 against the measures in expectation, and Table 2 against fitted rates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from nearone import theory
from nearone.study.design import Design
from nearone.study.experiments import Lab
from nearone.study.intervals import Interval, mean_interval
from nearone.study.procedures import Outcome
from nearone.theorems import THEOREMS, theorem_settings
from nearone.theory import Constants, Measure, Settings, StepMean, Terms
from nearone.theory.paper import SINGLE_STEP, first_step
from nearone.trials import Trial

_FIT_FROM = 0.1  # the share of the run left out of the fit, as Table 2's rates are for large K


@dataclass(frozen=True)
class Curve:
    """One measure's mean up to each of some steps K, and the theorem's bound on it.

    Attributes:
        cauchy_schwarz: the bound that the same constants give with no analysis.
        exponent: the p of K^-p, fitted over the last nine tenths of the run. None if a run's mean
            is not positive there.
    """

    steps: list[int]
    means: list[Interval]
    bounds: list[Terms]
    cauchy_schwarz: float
    exponent: Interval | None

    @property
    def verdict(self) -> Literal["infinite", "holds", "violated", "unclear"]:
        """Over all of `steps`."""
        pairs = [(mean, bound.total) for mean, bound in zip(self.means, self.bounds, strict=True)]
        if all(math.isinf(bound) for _, bound in pairs):
            return "infinite"
        if any(mean.low > bound for mean, bound in pairs):
            return "violated"
        return "holds" if all(mean.high <= bound for mean, bound in pairs) else "unclear"

    @property
    def looseness(self) -> float | None:
        """The last bound over the last mean, where that is clearly positive."""
        mean = self.means[-1]
        return self.bounds[-1].total / mean.value if mean.low > 0 else None


@dataclass(frozen=True)
class TheoremCheck:
    """One theorem's schedule at its best rate. If a run diverged it has no constants or curves.

    Attributes:
        constants: plug-in values, the extremes that these runs showed. The theorem wants constants
            that cover every possible run, so its value here is an estimate and not a bound.
    """

    name: str
    trial: Trial
    constants: Constants | None
    curves: dict[Measure, Curve]

    @property
    def table_exponent(self) -> float | None:
        """Table 2's p in O(K^-p), for the momentum measure and above a floor."""
        if self.name in SINGLE_STEP:
            return None
        keywords = self.trial.keywords
        power: float = keywords.get("lr_power", 0) + keywords.get("beta2_power", 0) / 2
        return min(power, 1 - power) if power else 1.0

    @property
    def pace(self) -> Literal["faster", "slower", "consistent"] | None:
        """How the momentum measure's fitted exponent compares with Table 2's."""
        fitted = self.curves["momentum"].exponent if self.curves else None
        if fitted is None or (stated := self.table_exponent) is None:
            return None
        return (
            "faster" if fitted.low > stated else "slower" if fitted.high < stated else "consistent"
        )


def theorem_trial(design: Design, name: str) -> Trial:
    return design.trial(betas=(0.9, 0.999), keywords=theorem_settings(name))


def check_theorems(lab: Lab) -> list[TheoremCheck]:
    starts = [theorem_trial(lab.design, name) for name in THEOREMS]
    trials = [tuned.trial for tuned in lab.tune(starts, "theorems")]
    return list(map(check_theorem, THEOREMS, trials, lab.observe(trials, "theorems")))


def check_theorem(name: str, trial: Trial, runs: Sequence[Outcome]) -> TheoremCheck:
    if not all(run.sums for run in runs):
        return TheoremCheck(name, trial, None, {})
    constants = _plug_in(runs, trial.batch_size)
    curves = {m: _curve(name, trial, runs, constants, m) for m in get_args(Measure)}
    return TheoremCheck(name, trial, constants, curves)


def _plug_in(runs: Sequence[Outcome], batch_size: int) -> Constants:
    names = "D", "D_tilde", "G", "B", "M"
    return Constants(
        **{name: max(run.constants[name] for run in runs) for name in names},
        v_min=min(run.constants["v_min"] for run in runs),
        d=int(runs[0].constants["d"]),
        variance=np.mean([run.variances for run in runs], axis=0).max(),
        batch_size=batch_size,
    )


def _curve(
    name: str, trial: Trial, runs: Sequence[Outcome], constants: Constants, measure: Measure
) -> Curve:
    first = max(first_step(name), 1)
    steps = [end for end in runs[0].ends if end >= first]
    means = np.array([[run.mean(measure, first, last) for last in steps] for run in runs])
    # The schedules' powers are the defaults, here as in `theorem_trial`.
    settings = Settings(trial.lr, *trial.betas or ())

    def bound(last: int) -> Terms:
        if name not in SINGLE_STEP:
            return theory.theorem(name, constants, settings, last, measure)
        mean = StepMean(name, settings)
        mean.add(np.arange(first, last + 1))
        return mean.terms(constants, measure)

    return Curve(
        steps,
        [mean_interval(column) for column in means.T.tolist()],
        [bound(last) for last in steps],
        theory.cauchy_schwarz(constants, measure).total,
        _exponent(np.array(steps), means),
    )


def _exponent(steps: np.ndarray, means: np.ndarray) -> Interval | None:
    """A slope for each seed, since the points of one run are far from independent."""
    late = steps >= _FIT_FROM * steps[-1]
    if means[:, late].min() <= 0:
        return None
    slopes = np.polyfit(np.log(steps[late]), np.log(means[:, late]).T, 1)[0]
    return mean_interval((-slopes).tolist())
