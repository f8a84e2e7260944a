"""The programs that a step runs: a rule with its surroundings, and the gradient's norm."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch

from nearone import rules
from nearone.arrays import Array, Namespace
from nearone.kernels import rounding
from nearone.kernels.program import GRADIENT, Dtypes, Site, Task, Totals
from nearone.schedules import Coefficients, Schedule

WEIGHTS = "weights"


class Method(NamedTuple):
    """The choices of a parameter group that select a kernel."""

    rule: rules.Rule
    schedule: Schedule
    decay: rules.Decay
    maximize: bool
    clipped: bool
    tracked: bool
    stores_step: bool
    state_dtype: torch.dtype | None


class Statistics(Protocol):
    """Sums taken in the step's own pass. Hashable, since it is part of a program."""

    @property
    def totals(self) -> Totals: ...

    def observe(
        self,
        xp: Namespace,
        update: rules.Update,
        decay: rules.Decay,
        k: Coefficients,
        vectors: Mapping[str, Array],
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The observer's own vectors to store, and the terms of its totals."""


@dataclass(frozen=True)
class StepProgram:
    """Take the gradient, apply the rule, round what is stored in 16 bits, and observe."""

    method: Method
    dtypes: Dtypes
    statistics: Statistics | None

    @property
    def schedule(self) -> Schedule:
        return self.method.schedule

    @property
    def totals(self) -> Totals:
        return self.statistics.totals if self.statistics else {}

    def apply(
        self, xp: Namespace, vectors: Mapping[str, Array], k: Coefficients, site: Site
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        method, dtypes = self.method, dict(self.dtypes)
        g = vectors[GRADIENT] * k.gradient_scale if method.clipped else vectors[GRADIENT]
        state = {name: vectors[name] for name in method.rule.initial_state()}
        update = rules.update(
            xp, method.rule, method.decay, vectors[WEIGHTS], -g if method.maximize else g, state, k
        )
        stores = {WEIGHTS: update.after, **state}
        for stream, (name, exact) in enumerate(stores.items()):
            if dtypes[name].itemsize == 2:
                noise = rounding.noise(xp, site, k.tick, stream)
                stores[name] = rounding.round_stochastically(xp, exact, dtypes[name], noise)
        if dtypes[WEIGHTS].itemsize == 2:  # a NaN anywhere reaches the weight, where it must show
            stores[WEIGHTS] = xp.where(update.after == update.after, stores[WEIGHTS], update.after)
        if self.statistics is None:
            return stores, {}
        update = update._replace(after=stores[WEIGHTS])
        observed, terms = self.statistics.observe(xp, update, method.decay, k, vectors)
        return stores | observed, terms


@dataclass(frozen=True)
class NormProgram:
    """The gradient's sum of squares."""

    dtypes: Dtypes
    schedule = Schedule()

    @property
    def totals(self) -> Totals:
        return {"square": "sum"}

    def apply(
        self, xp: Namespace, vectors: Mapping[str, Array], k: Coefficients, site: Site
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        return {}, {"square": vectors[GRADIENT] * vectors[GRADIENT]}


def norm_task(step: Task) -> Task:
    """The task that measures the gradient which `step` will take."""
    return step._replace(program=NormProgram(step.program.dtypes[:1]), vectors={}, counters={})
