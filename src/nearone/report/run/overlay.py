"""One chart of several runs, and the series that go into it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nearone.record import Run
from nearone.report.charts import Label, colour
from nearone.report.downsampling import Array
from nearone.report.line_chart import Line, LineChart

Runs = dict[str, Run]
"""By label."""
Series = dict[str, tuple[Array, ...]]
"""A run's lines in one chart: by name (empty for an only line), steps, values and any errors."""

# In pixels, as Plotly's named dashes grow with the width of the line.
_DASHES = ("solid", "8px,5px", "2px,3px", "8px,3px,2px,3px")
_MAX_IN_A_LEGEND = 12  # more would crowd out the chart


def overlay(
    runs: Runs, title: str, label: Label, caption: str, pick: Callable[[Run], Series], **style: Any
) -> LineChart:
    """One chart of all runs. Colour tells runs apart, or the lines of a single run."""
    lines = []
    for position, (run_label, run) in enumerate(runs.items()):
        for index, (name, (steps, values, *errors)) in enumerate(pick(run).items()):
            if len(runs) > 1:
                name = f"{run_label}: {name}" if name else run_label
            look = colour(position if len(runs) > 1 else index), _DASHES[index % len(_DASHES)]
            lines.append(Line(name, steps, values, *look, *errors))
    ends = [int(end) for run in runs.values() for end in _ends(run.steps["step"])]
    return LineChart(
        title,
        label,
        caption,
        lines,
        span=(min(ends), max(ends)) if ends else None,
        legend=any(line.name for line in lines) and len(lines) <= _MAX_IN_A_LEGEND,
        **style,
    )


def _ends(steps: Array) -> Array:
    return steps[[0, -1]] if len(steps) else steps


def column(name: str, *, logged: bool = False) -> Callable[[Run], Series]:
    def pick(run: Run) -> Series:
        present = name in run.steps and (name in run.logged) == logged
        return {"": (run.steps["step"], run.steps[name])} if present else {}

    return pick


def by_window(windows: list[dict[str, Any]], *keys: str) -> tuple[Array, Array]:
    """Each window's last step, and its value under the nested `keys`, or NaN where it has none."""
    values: list[Any] = windows
    for key in keys:
        values = [value and value.get(key) for value in values]
    return np.array([window["step"] for window in windows]), np.array(values, float)


def titled(title: str, label: str, runs: Runs) -> str:
    return f"{title}: {label}" if len(runs) > 1 else title
