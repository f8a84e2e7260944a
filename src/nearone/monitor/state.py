"""All that the monitor knows of a run but its buffers, built up from tables of steps."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from nearone import theory
from nearone.kernels.reductions import SUM
from nearone.monitor.bounds.assessment import Assessment
from nearone.monitor.bounds.conditions import Conditions
from nearone.monitor.bounds.running_sums import RunningSums
from nearone.monitor.buffers import ParameterBuffers
from nearone.monitor.step_table import StepTable
from nearone.monitor.windows import OpenWindow
from nearone.theory.paper import SINGLE_STEP


class NonFinite(NamedTuple):
    """A gradient with a NaN or an infinity."""

    step: int
    tensor: str


@dataclass
class MonitorState:
    """`checkpoint.py` says how it is stored."""

    full: bool
    window_length: int
    steps: int = 0
    seconds: float = 0.0
    window: OpenWindow = field(default_factory=OpenWindow)
    last_window: dict[str, Any] | None = None
    """The summary of the last whole window."""
    non_finite: NonFinite | None = None
    sums: RunningSums = field(default_factory=RunningSums)
    conditions: Conditions = field(default_factory=Conditions)
    step_mean: theory.StepMean | None = None

    def add(self, table: StepTable) -> None:
        self.steps += len(table.steps)
        self.window.add(table)
        if not self.full:
            return
        self.conditions.see_steps(table, are_first=not self.sums.steps)
        self.sums.add(table)
        for name in set(SINGLE_STEP).intersection(self.conditions.theorems):
            self.step_mean = self.step_mean or theory.StepMean(
                name, self.conditions.theory_settings()
            )
            self.step_mean.add(table.steps[table.steps > self.conditions.head_steps] - 1)

    def assess(
        self, buffers: ParameterBuffers, reference: Mapping[int, Tensor] | None
    ) -> Assessment:
        evaluation, before = self.sums.evaluate(buffers, reference), self.steps - self.sums.steps
        return Assessment(self.sums, self.conditions, self.step_mean, evaluation, before)

    def summarise_window(self, buffers: ParameterBuffers) -> dict[str, Any]:
        """Describe the open window. If it is at its end, start the next at the current weights."""
        squares = buffers.reduce(_layer_terms, {"norm": SUM, "moved": SUM})
        stepped = set(buffers.stepped_and_unmoved()[0])
        names = buffers.trainable_names(stepped)
        squares["norm"][list(names.keys() - stepped)] = math.nan  # these weights are not read
        summary = self.window.summary(self.window_length, names, squares["norm"], squares["moved"])
        if self.full:
            here = self.assess(buffers, None)
            summary["run"] = here.summary()
        if self.steps % self.window_length == 0:
            if self.full:
                self.sums.move_anchor(buffers, here.at)
                self.conditions.anchor_moved()
            buffers.move_anchor()
            self.window = OpenWindow(self.steps + 1)
            self.last_window = summary if summary["whole"] else self.last_window
        return summary

    def renumber(self, moves: Mapping[int, int], tensor_count: int) -> None:
        self.window.renumber(moves, tensor_count)
        self.conditions.renumber(moves, tensor_count)


def _layer_terms(x: Any) -> Sequence[Tensor]:
    weights = x.weights.float() if x.weights.element_size() == 2 else x.weights
    return weights.square(), (weights - x.anchor).square()
