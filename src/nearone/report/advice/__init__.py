"""The report on a search for the learning rate: the advice, and the probes behind it."""

import math
import os

import numpy as np

from nearone.report.advice.charts import RateChart
from nearone.report.charts import ALARM, colour
from nearone.report.line_chart import Line, Mark
from nearone.report.notebook import cell
from nearone.report.page import Card, Note, Section, write_page
from nearone.report.text import counted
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
    introduction = (
        "Each probe is the whole run in fewer steps, with its schedule squeezed to fit. A longer "
        "run does best at a lower rate, so the advice lies below the best probe."
    )
    probes = Section("Probes", introduction, [_chart(sweep, advice) for sweep in advice.sweeps])
    write_page("Advice", [_card(advice, name)], [probes], path)


def notebook_html(advice: Advice) -> str:
    return cell(_card(advice, ""))


def _card(advice: Advice, name: str) -> Card:
    trial, is_unsure = advice.trial, advice.confidence == "low"
    warmup = f"Warm up over {counted(trial.warmup, 'step')}" if trial.warmup else "Use no warm-up"
    then = "decay linearly to 0 at" if trial.schedule == "linear" else "hold the rate until"
    return Card(
        name,
        f"An estimate, for the {advice.judged_on} loss",
        f"Learning rate {advice.lr:g}",
        f"{warmup}, and {then} step {advice.steps:,}, with batches of {advice.batch_size:,}.",
        [Note(text, is_unsure) for text in advice.remarks],
        ALARM if is_unsure else colour(0),
        code=advice.code,
    )


def _chart(sweep: Sweep, advice: Advice) -> RateChart:
    lines = []
    for index, seed in enumerate(sweep.seeds):
        rates, losses = np.array(list(sweep.losses(seed).items())).T
        lines.append(Line(f"seed {seed}", rates, losses, colour(index)))
    diverged = [Mark(result.trial.lr) for result in sweep.results if result.diverged]
    caption = f"The {advice.judged_on} loss at the end of each probe."
    if diverged:
        caption += " A red line is a probe that diverged."
    # Advice that was carried to another batch size does not belong among these probes.
    advised = advice.lr if sweep.results[0].trial.batch_size == advice.batch_size else None
    return RateChart(_title(sweep), "exact", caption, lines, marks=diverged, advised=advised)
