"""The report on recorded runs (docs/report.md)."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nearone.diagnosis import Diagnosis, diagnose
from nearone.record import Run
from nearone.report.charts import colour
from nearone.report.notebook import cell
from nearone.report.page import Note, write_page
from nearone.report.run.bounds import tightest_bound
from nearone.report.run.comparison import comparison_card
from nearone.report.run.loss_section import loss_chart
from nearone.report.run.notes import describe, remarks, verdict_card
from nearone.report.run.sections import run_sections


def summary(runs: Run | Sequence[Run]) -> str:
    """Each run's verdict and next step, as plain text. Findings start with `!`."""
    labelled = _labelled(runs)
    diagnoses = {label: diagnose(run) for label, run in labelled.items()}
    cards = [comparison_card(labelled, diagnoses)] if len(labelled) > 1 else []
    for label, run in labelled.items():
        card = verdict_card(diagnoses[label], label, describe(run))
        notes = [*card.notes, *remarks(run, diagnoses[label]), *map(Note, tightest_bound(run))]
        cards.append(replace(card, notes=notes))
    return "\n\n".join(map(str, cards))


def write_html(
    runs: Run | Sequence[Run], path: str | os.PathLike[str], *, refresh: float | None = None
) -> None:
    """Write the report on one run, or on several compared, to the file `path`.

    With `refresh`, the open page reloads itself after that many seconds.
    """
    labelled = _labelled(runs)
    diagnoses = {label: diagnose(run) for label, run in labelled.items()}
    cards = [verdict_card(diagnoses[name], name, describe(run)) for name, run in labelled.items()]
    if len(cards) > 1:  # each run's card takes the colour of its lines
        cards = [replace(card, colour=colour(index)) for index, card in enumerate(cards)]
        cards.insert(0, comparison_card(labelled, diagnoses))
    write_page("Training report", cards, run_sections(labelled, diagnoses), path, refresh)


def notebook_html(shown: Run | Diagnosis) -> str:
    """What either shows of itself in a notebook."""
    if isinstance(shown, Diagnosis):
        card = verdict_card(shown)
        return cell(replace(card, notes=[*card.notes, *map(Note, shown.unchecked)]))
    diagnosis, name = diagnose(shown), shown.name
    card = verdict_card(diagnosis, name, describe(shown))
    card = replace(card, notes=[*card.notes, *remarks(shown, diagnosis)])
    return cell(card, loss_chart({name: shown}, {name: diagnosis}))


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
