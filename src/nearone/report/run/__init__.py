"""The report on recorded runs (docs/report.md)."""

import os
from collections.abc import Sequence
from pathlib import Path

from nearone.record import Run
from nearone.report.charts import colour
from nearone.report.page import Card, write_page
from nearone.report.run.notes import describe, notes
from nearone.report.run.sections import run_sections
from nearone.report.text import bullet, printable


def summary(runs: Run | Sequence[Run]) -> str:
    """How each run is doing, as plain text. Lines that need attention start with `!`."""
    paragraphs = []
    for label, run in _labelled(runs).items():
        bullets = (bullet(note.text, note.alarming, indent="  ") for note in notes(run))
        paragraphs.append("\n".join([printable(f"{label}: {describe(run)}"), *bullets]))
    return "\n\n".join(paragraphs)


def write_html(runs: Run | Sequence[Run], path: str | os.PathLike[str]) -> None:
    """Write the report on one run, or on several overlaid, to the file `path`."""
    labelled = _labelled(runs)
    cards = [
        Card(label, "", describe(run), notes=notes(run), colour=colour(index))
        for index, (label, run) in enumerate(labelled.items())
    ]
    write_page("Training report", cards, run_sections(labelled), path)


def _labelled(runs: Run | Sequence[Run]) -> dict[str, Run]:
    """Each run under its folder's name, with as many parents as tell it from the others."""
    runs = [runs] if isinstance(runs, Run) else runs
    if not runs:
        raise ValueError("A report needs at least one run.")
    labels: dict[str, Run] = {}
    for position, run in enumerate(runs, start=1):
        others = [other.path.parts for other in runs if other.path != run.path]
        depth = 1
        while any(parts[-depth:] == run.path.parts[-depth:] for parts in others):
            depth += 1
        label = Path(*run.path.parts[-depth:]).as_posix()
        while label in labels:
            label += f" ({position})"
        labels[label] = run
    return labels
