"""What the page shows of the runs, section by section, and how far each figure can be trusted."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nearone.record import Run
from nearone.report.bounds import MEASURES, RecordedBound, bounds_of, full_windows, latest_bounds
from nearone.report.charts import INK, BoundChart, Chart, Heatmap, Label, Line, LineChart, colour
from nearone.report.layers import NORMS, layer_history
from nearone.report.text import listed, number, step_range
from nearone.report.thinning import Array

Runs = dict[str, Run]
# A run's lines in one chart: name (empty if it is the only one) -> steps, values and any errors.
Series = dict[str, tuple[Array, ...]]

_DASHES = ("solid", "dash", "dot", "dashdot")
_PHASES = ("descending", "flat", "noise", "non-finite")
_SETTINGS = {"lr": "Learning rate α", "beta1": "β1", "beta2": "β2"}
_NORMS = {
    "gradient_norm": ("Gradient norm ‖g‖", "Of the minibatch, as the optimizer takes it."),
    "momentum_norm": ("Momentum norm ‖m‖", "Of the raw first moment."),
    "update_norm": ("Update norm ‖Δθ‖", "How far each step moved the weights."),
    "step_term": ("Step term", "What the length of each step adds to the measures."),
    "max_gradient_square": ("Largest squared gradient entry", "The paper's M is its maximum."),
    "min_v": ("Smallest second moment", "The paper's v* is its minimum; the theorems need v* > 0."),
}


@dataclass
class Table:
    title: str
    label: Label
    header: list[str]
    rows: list[list[str]]
    folded: bool = False


@dataclass
class Section:
    title: str
    introduction: str
    charts: list[Chart]
    tables: list[Table] = field(default_factory=list)


def sections(runs: Runs) -> list[Section]:
    """The sections that have something to show."""
    found = [build(runs) for build in (_logged, _schedules, _measures, _norms, _layers, _bounds)]
    for section in found:
        section.charts = [chart for chart in section.charts if chart.weight]
        section.tables = [table for table in section.tables if table.rows]
    return [section for section in found if section.charts or section.tables]


def _overlay(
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
    alarms = [step for run in runs.values() for step in _non_finite_steps(run)[:1]]
    return LineChart(
        title,
        label,
        caption,
        lines,
        span=(min(ends), max(ends)) if ends else None,
        alarms=alarms,
        legend=any(line.name for line in lines),
        **style,
    )


def _ends(steps: Array) -> Array:
    return steps[[0, -1]] if len(steps) else steps


def _non_finite_steps(run: Run) -> list[int]:
    return [event["step"] for event in run.events if event["kind"] == "non-finite gradient"]


def _column(name: str, *, logged: bool = False) -> Callable[[Run], Series]:
    def pick(run: Run) -> Series:
        present = name in run.steps and (name in run.logged) == logged
        return {"": (run.steps["step"], run.steps[name])} if present else {}

    return pick


def _by_window(windows: list[dict[str, Any]], *values: Callable[[Any], Any]) -> tuple[Array, ...]:
    """The windows' last steps, then each of `values` for each window, with NaN for None."""
    steps = np.array([window["step"] for window in windows])
    return steps, *(np.array([value(window) for window in windows], float) for value in values)


def _logged(runs: Runs) -> Section:
    names = dict.fromkeys(name for run in runs.values() for name in run.logged)
    return Section(
        "Loss and logged values",
        "As you logged them. A long series is drawn faintly with all its spikes, under its local "
        "mean. A dotted red line marks the first non-finite gradient.",
        [
            _overlay(runs, name, "exact", "", _column(name, logged=True), noisy=True)
            for name in sorted(names, key=lambda name: name != "loss")
        ],
    )


def _schedules(runs: Runs) -> Section:
    def pick(setting: str) -> Callable[[Run], Series]:
        return lambda run: _distinct_schedules(run, setting)

    return Section(
        "Schedules",
        "The values that each step used. Groups with the same schedule share a line.",
        [
            _overlay(runs, title, "exact", "", pick(setting), scale="linear")
            for setting, title in _SETTINGS.items()
        ],
    )


def _distinct_schedules(run: Run, setting: str) -> Series:
    groups = defaultdict(list)
    for name, values in run.steps.items():
        if name.startswith(f"{setting}/") and name not in run.logged:
            groups[values.tobytes()].append(name.removeprefix(f"{setting}/"))
    return {
        f"group {listed(same)}" if len(groups) > 1 else "": (
            run.steps["step"],
            run.steps[f"{setting}/{same[0]}"],
        )
        for same in groups.values()
    }


def _measures(runs: Runs) -> Section:
    def phase(run: Run) -> Series:
        return {"": _by_window(run.windows, lambda w: _PHASES.index(w["phase"]))}

    def gain(run: Run) -> Series:
        return {"": _by_window(run.windows, lambda w: w["cooldown_gain"])}

    def from_start(run: Run) -> Series:
        return {
            "gradient": _by_window(
                run.windows, lambda w: w["gradient_measure"], lambda w: 1.96 * w["standard_error"]
            ),
            "momentum": _by_window(run.windows, lambda w: w["momentum_measure"]),
        }

    def whole_run(run: Run) -> Series:
        windows = full_windows(run)
        steps, *values = _by_window(
            windows, lambda w: w["run"]["gradient_measure"], lambda w: w["run"]["momentum_measure"]
        )
        return {name: (steps, each) for name, each in zip(MEASURES, values, strict=True)}

    def split(run: Run) -> Series:
        windows = [window for window in full_windows(run) if window["run"].get("split")]
        steps = np.array([window["step"] for window in windows])
        return {
            term: (steps, np.array([window["run"]["split"][term] for window in windows], float))
            for term in ("progress", "drift", "step", "lag")
        }

    charts: list[Chart] = [
        _overlay(
            runs,
            "Plateau test",
            "estimate",
            "Whether each window's gradient measure is clearly below zero, or clearly above.",
            phase,
            levels=_PHASES,
            scale="linear",
        ),
        _overlay(
            runs,
            "Gain from decaying the rate",
            "estimate",
            "The loss that decaying to zero would take off, at the windows that allow an estimate.",
            gain,
        ),
        _overlay(
            runs,
            "Measures against each window's start",
            "exact",
            "Negative in descent, positive when noise holds the run up. Any bars are an estimate: "
            "±1.96 standard errors.",
            from_start,
            scale="linear",
        ),
        _overlay(
            runs,
            "Measures of the whole run",
            "exact",
            "Means over all steps so far, (1.7) and (1.5), against the weights at that step.",
            whole_run,
        ),
        _overlay(
            runs,
            "What the measures are made of",
            "exact",
            "Progress, drift and step add up to the momentum measure; with lag, to the gradient's.",
            split,
        ),
    ]
    for measure, equation in zip(MEASURES, ("(1.6)", "(1.4)"), strict=True):
        title = f"{measure.capitalize()} measure against your reference"
        pick = _column(f"{measure}_measure")
        charts.append(_overlay(runs, title, "exact", f"{equation} at each step.", pick, noisy=True))
    return Section(
        "Measures",
        "The gradient measure is g·(θₖ − θ) and the momentum measure m·(θₖ − θ), for a reference "
        "θ. They describe the path taken. A small value does not show that the loss is near a "
        "minimum.",
        charts,
    )


def _norms(runs: Runs) -> Section:
    return Section(
        "Norms",
        "At each step, over all the weights. A log scale leaves zeros out.",
        [
            _overlay(runs, title, "exact", caption, _column(name), noisy=True)
            for name, (title, caption) in _NORMS.items()
        ],
    )


def _layers(runs: Runs) -> Section:
    section = Section(
        "Layers",
        "Root mean square a step, by tensor and window. Grey is zero, non-finite or no gradient. "
        "A cell that covers several windows shows the largest.",
        [],
    )
    for label, run in runs.items():
        layers = layer_history(run)
        if not layers.names:
            continue
        with np.errstate(all="ignore"):
            relative = layers.norms["update_norm"] / layers.norms["weight_norm"]
        maps = {"Gradient norm": layers.norms["gradient_norm"], "Update over weight norm": relative}
        section.charts += [
            Heatmap(_titled(title, label, runs), "exact", "", layers.names, layers.edges, values)
            for title, values in maps.items()
        ]
        rows = [
            [name, *(number(layers.norms[norm][row, -1]) for norm in NORMS)]
            for row, name in enumerate(layers.names)
        ]
        header = ["Tensor", "Weight norm", "Gradient norm", "Update norm", "Moved"]
        title = _titled("Every tensor in the last window", label, runs)
        section.tables.append(Table(title, "exact", header, rows, folded=True))
    return section


def _bounds(runs: Runs) -> Section:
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
                title = _titled(f"Bounds on the {measure} measure", label, runs)
                caption = (
                    "Under each name is its dominant term. A hollow mark is the size of a "
                    "negative value. Conditions are in the table."
                )
                section.charts.append(BoundChart(title, "bound", caption, finite, colour(position)))
        section.charts += _bound_histories(run, label, runs)
        header = ["Bound", "Measure", "Value", "Measured", "Ratio", "Dominant term", "Over"]
        section.tables += [
            Table(
                _titled("Every bound", label, runs),
                "bound",
                [*header, "Conditions, or why there is no value"],
                [_bound_row(bound) for bound in bounds],
            ),
            Table(
                _titled("Realised constants", label, runs),
                "exact",
                ["Constant", "Value"],
                [
                    [name, number(value)]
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
    steps = np.array([window["step"] for window in windows])
    names = list(dict.fromkeys(name for _, name in values))
    for measure in MEASURES:
        lines = [
            Line(name, steps, values[measure, name], colour(index))
            for index, name in enumerate(names)
        ]
        measured = np.array([window["run"][f"{measure}_measure"] for window in windows], float)
        lines.append(Line("measured", steps, measured, INK, "dot"))
        title = _titled(f"The {measure} measure and its bounds over time", label, runs)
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


def _titled(title: str, label: str, runs: Runs) -> str:
    return f"{title}: {label}" if len(runs) > 1 else title
