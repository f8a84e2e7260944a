"""The bounds that a record holds, with what a reader wants to know of each."""

import math
from dataclasses import dataclass
from typing import Any

from nearone.record import Run

MEASURES = ("gradient", "momentum")


@dataclass(frozen=True)
class RecordedBound:
    name: str
    measure: str
    value: float  # NaN where the bound does not apply
    measured: float
    status: str
    dominant: str | None
    first_step: int
    last_step: int

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.value)

    @property
    def ratio(self) -> float | None:
        """How many times its measured value the bound is, where that has a meaning."""
        return self.value / self.measured if self.is_finite and self.measured > 0 else None


def bounds_of(window: dict[str, Any]) -> list[RecordedBound]:
    return [
        RecordedBound(
            bound["name"],
            bound["measure"],
            math.nan if bound["value"] is None else bound["value"],
            math.nan if bound["measured"] is None else bound["measured"],
            bound["status"],
            _dominant(bound["terms"] or {}),
            *bound["steps"],
        )
        for bound in window["run"]["bounds"]
    ]


def full_windows(run: Run) -> list[dict[str, Any]]:
    """The windows that were recorded at the full level."""
    return [window for window in run.windows if window.get("run")]


def latest_bounds(run: Run) -> list[RecordedBound]:
    """The bounds at the last window that has any: the finite ones first, smallest first."""
    bounds = [bound for window in full_windows(run)[-1:] for bound in bounds_of(window)]
    return sorted(bounds, key=lambda b: (not b.is_finite, b.measure, b.value if b.is_finite else 0))


def _dominant(terms: dict[str, float]) -> str | None:
    known = {name: value for name, value in terms.items() if not math.isnan(value)}
    return max(known, key=known.__getitem__, default=None)
