"""The first screen's chart: the loss, with the findings marked on it."""

from dataclasses import replace

from nearone.diagnosis import Diagnosis
from nearone.diagnosis.history import History
from nearone.record import Run
from nearone.report.charts import colour
from nearone.report.line_chart import LineChart, Mark
from nearone.report.page import Section, Table
from nearone.report.run.notes import remarks
from nearone.report.run.overlay import Runs, Series, column, overlay, titled
from nearone.report.run.settings import differing_settings
from nearone.report.text import number

Diagnoses = dict[str, Diagnosis]
"""By the run's label."""


def loss_section(runs: Runs, diagnoses: Diagnoses) -> Section:
    section = Section("", "", [loss_chart(runs, diagnoses)])
    section.notes = [
        replace(note, title=label if len(runs) > 1 else "")
        for label, run in runs.items()
        for note in remarks(run, diagnoses[label])
    ]
    section.tables.append(differing_settings(runs))
    for label, diagnosis in diagnoses.items():
        figures = [*(f for each in diagnosis.findings for f in each.figures), *diagnosis.figures]
        rows = [[f.name, number(f.value), "exact" if f.exact else "estimate"] for f in figures]
        title = titled("The figures behind the verdict", label, runs)
        section.tables.append(Table(title, None, ["Figure", "Value", "Kind"], rows, folded=True))
    return section


def loss_chart(runs: Runs, diagnoses: Diagnoses) -> LineChart:
    """Or the gradient norm, if no run has a loss."""

    def losses(run: Run) -> Series:
        names = loss_names(run)
        return {n if len(names) > 1 else "": (run.steps["step"], run.steps[n]) for n in names}

    caption = "A long line is drawn faintly with all its spikes, under its local mean."
    chart = overlay(runs, "Loss", "exact", caption, losses, noisy=True, height=340)
    if chart.is_empty:
        caption, norm = "No finite loss was logged.", column("gradient_norm")
        chart = overlay(runs, "Size of the gradient", "exact", caption, norm, noisy=True)
    chart.marks = finding_marks(diagnoses)
    return chart


def loss_names(run: Run) -> list[str]:
    """The logged names that the diagnosis takes for the training loss and validation losses."""
    history = History.of(run)
    return [*filter(None, [history.loss_name]), *history.validation]


def finding_marks(diagnoses: Diagnoses) -> list[Mark]:
    return [
        Mark(finding.step, f"{label}: {finding.kind}", colour(position))
        if len(diagnoses) > 1
        else Mark(finding.step, finding.kind)
        for position, (label, diagnosis) in enumerate(diagnoses.items())
        for finding in diagnosis.findings
        if finding.step is not None
    ]
