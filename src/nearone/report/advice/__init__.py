"""The report on a search for the learning rate: the advice, and the probes behind it."""

import math
import os

import numpy as np

from nearone.report.advice.charts import RateChart
from nearone.report.charts import ALARM, Line, colour
from nearone.report.page import Note, Overview, Section, Table, write_page
from nearone.tuning.advice import Advice
from nearone.tuning.probes import Sweep

_BAR_WIDTH = 40


def summary(advice: Advice) -> str:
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


def write_html(advice: Advice, name: str, path: str | os.PathLike[str]) -> None:
    """Write the page on the workload called `name` to the file `path`."""
    code = Table("Python", "estimate", [], [[line] for line in advice.code.splitlines()])
    introduction = (
        "Each probe is the whole run in fewer steps, with its schedule squeezed to fit. A longer "
        "run does best at a lower rate, so the advice lies below the best probe."
    )
    notes = [Note(text, advice.confidence == "low") for text in advice.remarks]
    tint = ALARM if advice.confidence == "low" else colour(0)
    sections = [
        Section("Probes", introduction, [_chart(sweep, advice) for sweep in advice.sweeps]),
        Section("Lines to paste", "They do what Advice.build does.", [], [code]),
    ]
    write_page("Advice", [Overview(name, tint, advice.headline, notes)], sections, path)


def _chart(sweep: Sweep, advice: Advice) -> RateChart:
    lines = []
    for index, seed in enumerate(sweep.seeds):
        rates, losses = np.array(list(sweep.losses(seed).items())).T
        lines.append(Line(f"seed {seed}", rates, losses, colour(index)))
    diverged = [result.trial.lr for result in sweep.results if result.diverged]
    caption = f"The {advice.judged_on} loss at the end of each probe."
    if diverged:
        caption += " A red line is a probe that diverged."
    # Advice that was carried to another batch size does not belong among these probes.
    advised = advice.lr if sweep.results[0].trial.batch_size == advice.batch_size else None
    return RateChart(_title(sweep), "exact", caption, lines, alarms=diverged, advised=advised)
