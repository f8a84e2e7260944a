"""All that the monitor knows of a run, built up from blocks of steps."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from nearone import theory
from nearone.monitor.block import Block
from nearone.monitor.bounds import Assessment, head_steps
from nearone.monitor.conditions import Conditions
from nearone.monitor.ledger import Ledger
from nearone.monitor.tracks import Tracks
from nearone.monitor.windows import OpenWindow
from nearone.theory.paper import SINGLE_STEP


class NonFinite(NamedTuple):
    """A gradient with a NaN or an infinity."""

    step: int
    tensor: str


@dataclass
class Course:
    """Everything but the tracks. It is plain data, so a checkpoint holds it as one JSON text."""

    full: bool
    window_length: int
    steps: int = 0
    seconds: float = 0.0
    window: OpenWindow = field(default_factory=OpenWindow)
    last_window: dict[str, Any] | None = None
    """The summary of the last whole window."""
    non_finite: NonFinite | None = None
    ledger: Ledger = field(default_factory=Ledger)
    conditions: Conditions = field(default_factory=Conditions)
    step_mean: theory.StepMean | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Course":
        fields = json.loads(text)
        parts = {
            "window": OpenWindow,
            "ledger": Ledger,
            "conditions": Conditions,
            "step_mean": theory.StepMean,
        }
        fields |= {name: kind(**fields[name]) for name, kind in parts.items() if fields[name]}
        fields["non_finite"] = fields["non_finite"] and NonFinite(*fields["non_finite"])
        return cls(**fields)

    def add(self, block: Block, decoupled: list[bool]) -> None:
        self.steps += len(block.steps)
        self.window.add(block)
        if not self.full:
            return
        self.ledger.add(block, decoupled)
        self.conditions.see_steps(block)
        head = head_steps(self.conditions)
        for name in set(SINGLE_STEP).intersection(self.conditions.theorems):
            self.step_mean = self.step_mean or theory.StepMean(
                name, self.conditions.theory_settings()
            )
            self.step_mean.add(block.steps[block.steps > head] - 1)

    def flag(self, step: int, tensor: str) -> list[dict[str, Any]]:
        """Take note of a non-finite gradient. Returns the event to record, if it is the first."""
        if self.non_finite:
            return []
        self.non_finite = NonFinite(step, tensor)
        return [{"step": step, "kind": "non-finite gradient", "tensor": tensor}]

    def assess(self, tracks: Tracks, reference: Mapping[int, Tensor] | None) -> Assessment:
        evaluation = self.ledger.evaluate(tracks, reference)
        return Assessment(self.ledger, self.conditions, self.step_mean, evaluation)

    def summarise_window(self, tracks: Tracks) -> dict[str, Any]:
        """Describe the open window. If it is whole, start the next one at the current weights."""
        squares = tracks.reduce(_layer_terms, {"norm": "sum", "moved": "sum"})
        names, never_stepped = tracks.names()
        squares["norm"][never_stepped] = math.nan  # they have no track, and are not read
        summary = self.window.summary(self.window_length, names, squares["norm"], squares["moved"])
        if self.full:
            here = self.assess(tracks, None)
            summary["run"] = here.summary()
        if summary["whole"]:
            if self.full:
                self.ledger.move_anchor(tracks, here.at)
                self.conditions.anchor_moved()
            tracks.move_anchor()
            self.window, self.last_window = OpenWindow(self.steps + 1), summary
        return summary

    def renumber(self, moves: Mapping[int, int], tensor_count: int) -> None:
        self.window.renumber(moves, tensor_count)
        self.conditions.renumber(moves, tensor_count)


def _layer_terms(x: Any) -> Sequence[Tensor]:
    weights = x.weights.float() if x.weights.element_size() == 2 else x.weights
    return weights.square(), (weights - x.anchor).square()
