"""The section that sets each bound beside what it bounds."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from nearone.record import Run
from nearone.report.charts import INK, Chart, colour
from nearone.report.downsampling import Array
from nearone.report.line_chart import Line, LineChart
from nearone.report.page import Note, Section, Table
from nearone.report.run.bound_chart import BoundChart
from nearone.report.run.bounds import (
    MEASURES,
    RecordedBound,
    bounds_of,
    full_windows,
    latest_bounds,
    tightest_bound,
)
from nearone.report.run.overlay import Runs, by_window, titled
from nearone.report.text import number, step_range

_BOUNDS = {
    "sharp": "It follows the run step by step and gives little away, so it is the closest.",
    "lean": "A shorter proof than the paper's, from the run's largest gradient and distance.",
    "general": "The paper's own argument, for any schedule.",
    "theorem": "Each of 3.1 to 3.6 is that argument for one of the paper's six schedules.",
    "cauchy-schwarz": "Gradient size times distance, with no analysis: the mark to beat.",
}
_CONSTANTS = {
    "D": "A bound, not exact, on the weights' largest distance from their latest values",
    "D_tilde": "The largest squared distance of any one weight from its latest value",
    "B": "The largest norm of a gradient or of the momentum",
    "M": "The largest squared entry of a gradient",
    "v_min": "The smallest entry of the second moment",
    "d": "The number of weights",
}


def bound_section(runs: Runs) -> Section:
    section = Section(
        "Bounds",
        "A bound is a ceiling that mathematics puts on a measure, from this run's own largest "
        "gradients and distances, against its latest weights. Each holds under the conditions in "
        "the table. They explain a run afterwards, and predict nothing.",
        [],
    )
    notes, kinds = [], set()
    for position, (label, run) in enumerate(runs.items()):
        bounds = latest_bounds(run)
        notes += [Note(text, title=label if len(runs) > 1 else "") for text in tightest_bound(run)]
        kinds |= {bound.name.split()[0] for bound in bounds}
        for measure in MEASURES:
            if finite := [b for b in bounds if b.measure == measure and b.is_finite]:
                title = titled(f"Bounds on the {measure} measure", label, runs)
                caption = (
                    "Under each name is its dominant (largest) term. A hollow mark is the size of "
                    "a negative value. Conditions are in the table."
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
                ["Constant", "Value", "Meaning"],
                [
                    [name, number(value), _CONSTANTS.get(name, "")]
                    for window in full_windows(run)[-1:]
                    for name, value in window["run"]["constants"].items()
                ],
                folded=True,
            ),
        ]
    section.notes = notes + [Note(text, title=k) for k, text in _BOUNDS.items() if k in kinds]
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
