"""What the page shows of the runs, section by section, and how far each figure can be trusted."""

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from nearone.record import Run
from nearone.report.charts import Heatmap
from nearone.report.page import Section, Table
from nearone.report.run.bound_section import bound_section
from nearone.report.run.layers import NORMS, layer_history
from nearone.report.run.measure_section import measure_section
from nearone.report.run.overlay import Runs, Series, column, overlay, titled
from nearone.report.text import listed, number

_MAX_SCHEDULES = 8
_SETTINGS = {"lr": "Learning rate α", "beta1": "β1", "beta2": "β2"}
_NORMS = {
    "gradient_norm": ("Gradient norm ‖g‖", "Of the minibatch, as the optimizer takes it."),
    "momentum_norm": ("Momentum norm ‖m‖", "Of the raw first moment."),
    "update_norm": ("Update norm ‖Δθ‖", "How far each step moved the weights."),
    "step_term": ("Step term", "What the length of each step adds to the measures."),
    "max_gradient_square": ("Largest squared gradient entry", "The paper's M is its maximum."),
    "min_v": ("Smallest second moment", "The paper's v* is its minimum; the theorems need v* > 0."),
}


def run_sections(runs: Runs) -> list[Section]:
    builders = _logged, _schedules, measure_section, _norms, _layers, bound_section
    return [build(runs) for build in builders]


def _logged(runs: Runs) -> Section:
    names = dict.fromkeys(name for run in runs.values() for name in run.logged)
    return Section(
        "Loss and logged values",
        "As you logged them. A long series is drawn faintly with all its spikes, under its local "
        "mean. A dotted red line marks the first non-finite gradient.",
        [
            overlay(runs, name, "exact", "", column(name, logged=True), noisy=True)
            for name in sorted(names, key=lambda name: name != "loss")
        ],
    )


def _schedules(runs: Runs) -> Section:
    def pick(setting: str) -> Callable[[Run], Series]:
        return lambda run: _distinct_schedules(run, setting)

    return Section(
        "Schedules",
        "The values that each step used. Groups with the same schedule share a line. "
        f"Of more than {_MAX_SCHEDULES} schedules, that many are drawn, evenly spaced.",
        [
            overlay(runs, title, "exact", "", pick(setting), scale="linear")
            for setting, title in _SETTINGS.items()
        ],
    )


def _distinct_schedules(run: Run, setting: str) -> Series:
    groups = defaultdict(list)
    for name, values in run.steps.items():
        if name.startswith(f"{setting}/") and name not in run.logged:
            groups[values.tobytes()].append(name.removeprefix(f"{setting}/"))
    alike = list(groups.values())
    shown = np.linspace(0, len(alike) - 1, min(len(alike), _MAX_SCHEDULES)).round().astype(int)
    return {
        f"group {listed(same)}" if len(groups) > 1 else "": (
            run.steps["step"],
            run.steps[f"{setting}/{same[0]}"],
        )
        for same in (alike[index] for index in shown)
    }


def _norms(runs: Runs) -> Section:
    return Section(
        "Norms",
        "At each step, over all the weights. A log scale leaves zeros out.",
        [
            overlay(runs, title, "exact", caption, column(name), noisy=True)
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
            Heatmap(titled(title, label, runs), "exact", "", layers.names, layers.edges, values)
            for title, values in maps.items()
        ]
        current = set(layers.last_names)
        rows = [
            [name, *(number(layers.norms[norm][row, -1]) for norm in NORMS)]
            for row, name in enumerate(layers.names)
            if name in current
        ]
        header = ["Tensor", "Weight norm", "Gradient norm", "Update norm", "Moved"]
        title = titled("Every tensor in the last window", label, runs)
        section.tables.append(Table(title, "exact", header, rows, folded=True))
    return section
