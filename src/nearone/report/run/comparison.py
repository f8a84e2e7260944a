"""Which of several runs is better."""

import math
from collections.abc import Iterator

import numpy as np

from nearone.diagnosis.history import History
from nearone.diagnosis.series import Estimate, Floats, Series
from nearone.report.downsampling import means
from nearone.report.page import Card, Note
from nearone.report.run.loss_section import Diagnoses
from nearone.report.run.overlay import Runs
from nearone.report.run.settings import differing_settings
from nearone.report.text import counted, listed

_CANNOT_TELL = "Cannot tell which run is better"
_LAST_SHARE = 0.1  # of the shared steps, over which the losses are averaged
_BLOCKS = 10
_FEWEST_VALUES = 3  # to show their noise


def comparison_card(runs: Runs, diagnoses: Diagnoses) -> Card:
    intact = {name: run for name, run in runs.items() if diagnoses[name].verdict != "broken"}
    broken = [name for name in runs if name not in intact]
    started = {name: run for name, run in intact.items() if len(run.steps["step"])}
    notes: list[str] = []
    if not intact:
        headline, lead = "No run is better", "All are broken."
    elif len(started) == 1 and broken:
        headline, lead = f"{next(iter(started))} is better", "It alone is not broken."
    elif len(started) < 2:
        headline, lead = _CANNOT_TELL, "Fewer than two have steps to compare."
    else:
        headline, lead, notes = _by_loss(started)
    if left_out := [name for name in runs if name not in started]:
        reason = "broken" if left_out == broken else "broken or without steps"
        notes.append(f"Not ranked, as {reason}: {listed(left_out, most=8)}.")
    if names := [row[0] for row in differing_settings(runs).rows]:
        notes.append(f"Settings that differ: {listed(names, most=8)}.")
    else:
        notes.append("Their recorded settings are the same.")
    return Card("Comparison", counted(len(runs), "run"), headline, lead, list(map(Note, notes)))


def _by_loss(runs: Runs) -> tuple[str, str, list[str]]:
    """A headline, the reason for it, and remarks."""
    if not (shared := next(_shared_losses(runs), None)):
        reason = f"They share no loss with {_FEWEST_VALUES} values each over common steps."
        return _CANNOT_TELL, reason, []
    name, losses, first, last = shared
    levels = _levels(losses, last - _LAST_SHARE * (last - first), last)
    best, *rest = ranking = sorted(levels, key=lambda label: levels[label].value)
    level = [label for label in rest if not levels[label].minus(levels[best]).low > 0]
    values = listed([f"{levels[label].value:.4g} for {label}" for label in ranking], most=8)
    lead = f"Near step {last:,}, the {name} is about {values}."
    notes = [
        f"{label} went on to step {loss.steps[-1]:,}, and about {loss.latest().value:.4g}. That "
        "does not count, as not every run got so far."
        for label, loss in losses.items()
        if loss.steps[-1] > last + _LAST_SHARE * (last - first)
    ]
    if not level:
        notes.append("The gap exceeds the noise within these runs. Another seed may still differ.")
        return f"{best} is {'better' if len(rest) == 1 else 'best'}", lead, notes
    tied = f"{listed([best, *level[:-1]], most=8)} and {level[-1]}"
    lead += f" The gap between {tied} is within their noise."
    return _CANNOT_TELL if level == rest else f"{tied} are level, and lead", lead, notes


def _shared_losses(runs: Runs) -> Iterator[tuple[str, dict[str, Series], int, int]]:
    """Each loss that all runs have, validation first, with the first and last step they share."""
    histories = {label: History.of(run) for label, run in runs.items()}
    candidates = [
        (name, {label: each.validation[name] for label, each in histories.items()})
        for name in next(iter(histories.values())).validation
        if all(name in each.validation for each in histories.values())
    ]
    candidates.append(("training loss", {label: each.loss for label, each in histories.items()}))
    for name, losses in candidates:
        if all(losses.values()):
            first = max(int(loss.steps[0]) for loss in losses.values())
            last = min(int(loss.steps[-1]) for loss in losses.values())
            counts = (len(loss.between(0, last)) for loss in losses.values())
            if first <= last and min(counts) >= _FEWEST_VALUES:
                yield name, losses, first, last


def _levels(losses: dict[str, Series], first: float, last: int) -> dict[str, Estimate]:
    """Each loss over the same steps: at the last one, if any has too few values for a mean."""
    fewest = min(len(loss.between(first, last)) for loss in losses.values())
    levels = {}
    for label, loss in losses.items():
        if fewest >= _BLOCKS:
            # Neighbouring losses move together, so their own scatter may understate the error.
            tail = loss.between(first, last)
            of_blocks = _noise(means(tail.values, _BLOCKS)) / math.sqrt(_BLOCKS)
            value, error = tail.mean()
            levels[label] = Estimate(value, max(error, of_blocks))
        else:
            noise = _noise(loss.between(0, last).values[-_BLOCKS:])
            levels[label] = Estimate(float(np.interp(last, loss.steps, loss.values)), noise)
    return levels


def _noise(values: Floats) -> float:
    """From second differences, as a sparse loss may fall by more than its noise between values."""
    return 1.4826 * float(np.median(np.abs(np.diff(values, 2)))) / math.sqrt(6)
