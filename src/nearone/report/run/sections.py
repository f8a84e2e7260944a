"""What the page shows of the runs, section by section, and how far each figure can be trusted."""

from collections import defaultdict

import numpy as np

from nearone.record import Run
from nearone.report.charts import Chart
from nearone.report.line_chart import LineChart, Mark
from nearone.report.page import Section
from nearone.report.run.bound_section import bound_section
from nearone.report.run.layer_section import layer_section
from nearone.report.run.loss_section import Diagnoses, finding_marks, loss_names, loss_section
from nearone.report.run.measure_section import measure_section
from nearone.report.run.overlay import Runs, Series, column, overlay
from nearone.report.text import listed

_MAX_SCHEDULES = 8
_SETTINGS = {
    "lr": ("Learning rate α", ""),
    "beta1": ("β1", "How much of its average of the gradients the optimizer keeps at each step."),
    "beta2": ("β2", "The same for its average of their squares."),
}
_NORMS = {
    "momentum_norm": ("Momentum norm ‖m‖", "Of the optimizer's running average of the gradients."),
    "update_norm": ("Update norm ‖Δθ‖", "How far each step moved the weights."),
}


def run_sections(runs: Runs, diagnoses: Diagnoses) -> list[Section]:
    builders = _logged, _schedules, _norms, layer_section, measure_section, bound_section
    sections = [build(runs) for build in builders]
    marks = [Mark(mark.step, colour=mark.colour) for mark in finding_marks(diagnoses)]
    for chart in (chart for section in sections for chart in section.charts):
        if isinstance(chart, LineChart) and chart.span:
            chart.marks = marks
    return [loss_section(runs, diagnoses), *sections]


def _logged(runs: Runs) -> Section:
    names: dict[str, None] = {}
    for run in runs.values():
        losses = loss_names(run)
        names |= dict.fromkeys(name for name in run.logged if name not in losses)
    return Section(
        "Logged values",
        "As you logged them.",
        [overlay(runs, name, "exact", "", column(name, logged=True), noisy=True) for name in names],
    )


def _schedules(runs: Runs) -> Section:
    return Section(
        "Schedules",
        "The values that each step used. Groups with the same schedule share a line.",
        [_schedule_chart(runs, setting) for setting in _SETTINGS],
    )


def _schedule_chart(runs: Runs, setting: str) -> Chart:
    schedules = {run: _groups_by_schedule(run, setting) for run in runs.values()}

    def pick(run: Run) -> Series:
        alike = schedules[run]
        shown = np.linspace(0, len(alike) - 1, min(len(alike), _MAX_SCHEDULES)).round().astype(int)
        return {
            f"group {listed(same)}" if len(alike) > 1 else "": (
                run.steps["step"],
                run.steps[f"{setting}/{same[0]}"],
            )
            for same in (alike[index] for index in shown)
        }

    title, caption = _SETTINGS[setting]
    chart = overlay(runs, title, "exact", caption, pick, scale="linear")
    if (most := max(map(len, schedules.values()))) > _MAX_SCHEDULES:
        chart.left_out = f"Thinned: {_MAX_SCHEDULES} of {most} schedules, evenly spaced."
    return chart


def _groups_by_schedule(run: Run, setting: str) -> list[list[str]]:
    groups = defaultdict(list)
    for name, values in run.steps.items():
        if name.startswith(f"{setting}/") and name not in run.logged:
            groups[values.tobytes()].append(name.removeprefix(f"{setting}/"))
    return list(groups.values())


def _norms(runs: Runs) -> Section:
    caption = "Of each batch. A jump is a bad batch, or the start of an instability."
    charts: list[Chart] = [
        overlay(runs, "Gradient norm ‖g‖", "exact", caption, _gradient_norms, noisy=True)
    ]
    for name, (title, caption) in _NORMS.items():
        charts.append(overlay(runs, title, "exact", caption, column(name), noisy=True))
    return Section(
        "Norms", "At each step, over all the weights. A log scale leaves zeros out.", charts
    )


def _gradient_norms(run: Run) -> Series:
    clipped, unclipped = column("gradient_norm")(run), column("unclipped_gradient_norm")(run)
    if clipped and unclipped and (unclipped[""][1] > clipped[""][1]).any():
        return {"before clipping": unclipped[""], "after clipping": clipped[""]}
    return clipped or unclipped
