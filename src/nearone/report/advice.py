"""Advice with its probes: in the terminal, and drawn on an offline page."""

import math
import os
from dataclasses import dataclass

import numpy as np

from nearone.report.charts import ALARM, INK, Figure, Line, LineChart, colour
from nearone.report.findings import Finding
from nearone.report.page import Card, write_page
from nearone.report.sections import Section, Table
from nearone.tuning.advice import Advice
from nearone.tuning.probes import Sweep

_BAR_WIDTH = 40


@dataclass
class RateChart(LineChart):
    """Loss against rate. `alarms` are the rates that diverged."""

    advised: float | None = None

    def figure(self, points: int) -> Figure:
        figure = super().figure(points)
        layout = figure["layout"]
        rates = sorted({rate for line in self.lines for rate in line.steps.tolist()})
        layout["xaxis"] |= {"type": "log", "tickvals": rates, "tickformat": ".2~g"}
        layout["xaxis"]["title"]["text"] = "learning rate"
        for trace in figure["data"]:
            trace["hovertemplate"] = "rate %{x:.2~g}: loss %{y:.5~g}"
        if self.advised:
            layout["shapes"].append(
                {"type": "line", "x0": self.advised, "x1": self.advised, "yref": "paper"}
                | {"y0": 0, "y1": 1, "line": {"color": INK, "width": 1, "dash": "dash"}}
                | {"label": {"text": "advised", "textposition": "end", "xanchor": "right"}}
            )
        return figure


def advice_summary(advice: Advice) -> str:
    """Each probe as a bar, the best one shortest, and then the advice."""
    lines = []
    for sweep in advice.sweeps:
        lines.append(f"{_title(sweep)} ({advice.judged_on} loss, exact)")
        for seed in sweep.seeds:
            lines += _bars(seed, sweep.losses(seed))
        lines.append("")
    return "\n".join([*lines, str(advice)])


def _title(sweep: Sweep) -> str:
    return f"{sweep.purpose}, {sweep.steps:,} steps each"


def _bars(seed: int, losses: dict[float, float]) -> list[str]:
    finite = [loss for loss in losses.values() if math.isfinite(loss)]
    least, most = min(finite, default=0.0), max(finite, default=0.0)
    lines = []
    for rate, loss in losses.items():
        outcome = f"{'diverged':>10}"
        if math.isfinite(loss):
            length = round(_BAR_WIDTH * (loss - least) / (most - least or 1))
            outcome = f"{loss:>10.4g}  {'#' * (1 + length)}"
        lines.append(f"  seed {seed}  rate {rate:<8g}{outcome}")
    return lines


def write_advice(advice: Advice, name: str, path: str | os.PathLike[str]) -> None:
    """Write the page on the workload called `name` to the file `path`."""
    charts = [_chart(sweep, advice) for sweep in advice.sweeps]
    code = Table("Python", "estimate", [], [[line] for line in advice.code.splitlines()])
    introduction = (
        "Each probe is the whole run in fewer steps, with its schedule squeezed to fit. A longer "
        "run does best at a lower rate, so the advice lies below the best probe."
    )
    findings = [Finding(text, advice.confidence == "low") for text in advice.remarks]
    tint = ALARM if advice.confidence == "low" else colour(0)
    sections = [
        Section("Probes", introduction, [chart for chart in charts if chart.weight]),
        Section("Lines to paste", "They do what Advice.build does.", [], [code]),
    ]
    write_page("Advice", [Card(name, tint, advice.headline, findings)], sections, path)


def _chart(sweep: Sweep, advice: Advice) -> RateChart:
    lines = []
    for index, seed in enumerate(sweep.seeds):
        rates, losses = np.array(list(sweep.losses(seed).items())).T
        lines.append(Line(f"seed {seed}", rates, losses, colour(index)))
    diverged = [result.trial.lr for result in sweep.results if result.diverged]
    caption = f"The {advice.judged_on} loss at the end of each probe."
    if diverged:
        caption += " A red line is a probe that diverged."
    probed_here = sweep.results[0].trial.batch_size == advice.batch_size
    return RateChart(
        _title(sweep),
        "exact",
        caption,
        lines,
        alarms=diverged,  # type: ignore[arg-type]
        advised=advice.lr if probed_here else None,
    )
