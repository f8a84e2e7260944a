"""The bounds that a record holds, with what a reader wants to know of each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nearone.record import Run
from nearone.report.text import number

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


def tightest_bound(run: Run) -> Iterator[str]:
    """A sentence on it, and one on each of the paper's theorems that applies."""
    bounds = latest_bounds(run)
    usable = [bound for bound in bounds if bound.is_finite and math.isfinite(bound.measured)]
    if usable:
        best = min(usable, key=lambda bound: (bound.measure, bound.value - bound.measured))
        relation = "against" if best.ratio is None else f"{number(best.ratio)} times"
        term = f"; its dominant term is {best.dominant}" if best.dominant else ""
        yield (
            f'The tightest bound on the {best.measure} measure is "{best.name}": '
            f"{number(best.value)}, {relation} the measured {number(best.measured)}{term}."
        )
        for bound in bounds:
            if bound.name.startswith("theorem") and bound.measure == best.measure and bound.ratio:
                yield (
                    f"The paper's {bound.name} gives {number(bound.value)}, "
                    f"{number(bound.ratio)} times what it bounds."
                )
    elif bounds:
        yield "No bound has a finite value on this run."


def _dominant(terms: dict[str, float]) -> str | None:
    known = {name: value for name, value in terms.items() if not math.isnan(value)}
    return max(known, key=known.__getitem__, default=None)
