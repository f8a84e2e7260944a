"""The section that sets each bound beside what it bounds."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nearone.record import Run
from nearone.report.charts import INK, Chart, colour
from nearone.report.downsampling import Array
from nearone.report.line_chart import Line, LineChart
from nearone.report.page import Section, Table
from nearone.report.run.bound_chart import BoundChart
from nearone.report.run.bounds import (
    MEASURES,
    RecordedBound,
    bounds_of,
    full_windows,
    latest_bounds,
)
from nearone.report.run.overlay import Runs, by_window, titled
from nearone.report.text import number, step_range


def bound_section(runs: Runs) -> Section:
    section = Section(
        "Bounds",
        "Upper bounds on this run's mean measures, from its own constants, against its latest "
        "weights. Each holds under the conditions in the table. They explain a run afterwards, and "
        "predict nothing.",
        [],
    )
    for position, (label, run) in enumerate(runs.items()):
        bounds = latest_bounds(run)
        for measure in MEASURES:
            if finite := [b for b in bounds if b.measure == measure and b.is_finite]:
                title = titled(f"Bounds on the {measure} measure", label, runs)
                caption = (
                    "Under each name is its dominant term. A hollow mark is the size of a "
                    "negative value. Conditions are in the table."
                )
                section.charts.append(BoundChart(title, "bound", caption, finite, colour(position)))
        section.charts += _bound_histories(run, label, runs)
        header = ["Bound", "Measure", "Value", "Measured", "Ratio", "Dominant term", "Over"]
        section.tables += [
            Table(
                titled("Every bound", label, runs),
                "bound",
                [*header, "Conditions, or why there is no value"],
                [_bound_row(bound) for bound in bounds],
            ),
            Table(
                titled("Realised constants", label, runs),
                "exact",
                ["Constant", "Value"],
                [
                    ["D (a bound, not exact)" if name == "D" else name, number(value)]
                    for window in full_windows(run)[-1:]
                    for name, value in window["run"]["constants"].items()
                ],
                folded=True,
            ),
        ]
    return section


def _bound_histories(run: Run, label: str, runs: Runs) -> Iterator[Chart]:
    windows = full_windows(run)
    if len(windows) < 2:
        return
    values: dict[tuple[str, str], Array] = defaultdict(lambda: np.full(len(windows), np.nan))
    for index, window in enumerate(windows):
        for bound in bounds_of(window):
            values[bound.measure, bound.name][index] = bound.value
    names = list(dict.fromkeys(name for _, name in values))
    for measure in MEASURES:
        steps, measured = by_window(windows, "run", f"{measure}_measure")
        lines = [
            Line(name, steps, values[measure, name], colour(index))
            for index, name in enumerate(names)
        ]
        lines.append(Line("measured", steps, measured, INK, "dot"))
        title = titled(f"The {measure} measure and its bounds over time", label, runs)
        caption = "The whole run's measure; values at or below zero are left out."
        yield LineChart(title, "bound", caption, lines, scale="log")


def _bound_row(bound: RecordedBound) -> list[str]:
    return [
        bound.name,
        bound.measure,
        "none" if math.isnan(bound.value) else number(bound.value),
        number(bound.measured),
        number(bound.ratio),
        bound.dominant or "-",
        step_range(bound.first_step, bound.last_step),
        bound.status,
    ]
