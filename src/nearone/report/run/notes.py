"""A few plain sentences on how a run is doing. The terminal and the page show the same ones."""

import math
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import numpy as np

from nearone.record import Run
from nearone.report.page import Note
from nearone.report.run.bounds import latest_bounds
from nearone.report.run.layers import EXPLOSION_FACTOR, distinct_names, exploding
from nearone.report.text import counted, listed, number, step_range

_PHASES = {
    "descending": "Still descending over {steps}",
    "noise": "Held up by noise over {steps}: the weights rattle more than they advance",
    "flat": "Neither clear descent nor clear noise over {steps}, which does not show a minimum",
}


def describe(run: Run) -> str:
    """One line on what was trained, and for how long."""
    info, steps = run.info, run.steps["step"]
    parts = [str(info.get("optimizer", "Unknown optimizer"))]
    if "weights" in info:
        parts.append(counted(info["weights"], "weight"))
    if len(steps):
        parts.append(step_range(steps[0], steps[-1]))
    if "time" in run.steps and math.isfinite(seconds := run.steps["time"][-1]):
        parts.append(f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=int(seconds))))
    if "level" in info:
        parts.append(f"{info['level']} level")
    return ", ".join(parts)


def notes(run: Run) -> list[Note]:
    """What needs attention first, then the rest."""
    if not (len(run.steps["step"]) or run.windows):
        return [*_events(run), Note("No step has been recorded yet.")]
    found = [*_events(run), *_gaps(run), *_loss(run)]
    if run.windows and "phase" in run.windows[-1]:
        # A short last window says little, so judge by the last whole one where there is one.
        window = next((w for w in reversed(run.windows) if w.get("whole")), run.windows[-1])
        found += [*_phase(run, window), *_layers(run, window), *_tightest_bound(run)]
    else:
        found.append(Note("No window has ended yet, so it is too early to judge the descent."))
    return sorted(found, key=lambda note: not note.alarming)


def first_non_finite(run: Run) -> dict[str, Any] | None:
    return next((event for event in run.events if event["kind"] == "non-finite gradient"), None)


def _events(run: Run) -> Iterator[Note]:
    if first := first_non_finite(run):
        where = "" if first.get("tensor") is None else f", in {first['tensor']}"
        yield Note(f"The first non-finite gradient came at step {first['step']:,}{where}.", True)
    skipped = [event["step"] for event in run.events if event["kind"] == "skipped step"]
    if skipped:
        yield Note(f"{counted(len(skipped), 'step')} skipped, first at step {skipped[0]:,}.")


def _gaps(run: Run) -> Iterator[Note]:
    steps = run.steps["step"]
    # If the file of steps was cut short or lost, only the windows show where the run ended.
    ends = [*steps[-1:], *(window["step"] for window in run.windows[-1:])]
    first = steps[0] if len(steps) else run.windows[0]["first_step"]
    if missing := int(max(ends) - first) + 1 - len(steps):
        yield Note(f"The record lacks {counted(missing, 'step')} within its range.")


def _loss(run: Run) -> Iterator[Note]:
    if "loss" not in run.logged:
        return
    loss, steps = run.steps["loss"], run.steps["step"]
    if np.isinf(loss).any():
        yield Note(f"The loss was first infinite at step {steps[np.isinf(loss)][0]:,}.", True)
    if "loss" in run.first_nan:
        yield Note(f"The loss was first NaN at step {run.first_nan['loss']:,}.", True)
    loss, steps = loss[np.isfinite(loss)], steps[np.isfinite(loss)]
    if not len(loss):
        yield Note("No logged loss is finite.", True)
    elif len(loss) == 1:
        yield Note(f"The loss was {number(loss[0])} at step {steps[0]:,}.")
    else:
        tail = min(max(len(loss) // 20, 1), 500)
        mean = "a mean of " if tail > 1 else ""
        yield Note(
            f"The loss went from {number(loss[0])} at step {steps[0]:,} to {mean}"
            f"{number((loss[-tail:] / tail).sum())} {'over' if tail > 1 else 'at'} "
            f"{step_range(steps[-tail], steps[-1])}."
        )


def _phase(run: Run, window: dict[str, Any]) -> Iterator[Note]:
    if run.windows[-1]["phase"] == "non-finite":
        window = run.windows[-1]
    steps = step_range(window["first_step"], window["step"])
    if window["phase"] == "non-finite":
        yield Note(f"The measures are not finite over {steps}.", True)
        return
    basis = "an estimate" if window["whole"] else "a rough estimate, from an unfinished window"
    yield Note(f"{_PHASES[window['phase']].format(steps=steps)} ({basis}).")
    if window["cooldown_gain"] is None:
        status = window["cooldown_status"].rstrip(".")
        yield Note(f"What decaying the rate would gain is not known: {status}.")
    else:
        yield Note(
            f"Decaying the rate to zero from step {window['step']:,} would lower the loss by about "
            f"{number(window['cooldown_gain'])} (an estimate)."
        )


def _layers(run: Run, window: dict[str, Any]) -> Iterator[Note]:
    if names := exploding(run):
        yield Note(
            f"Exploding: {listed(names)} (weights or gradient non-finite, or over "
            f"{EXPLOSION_FACTOR} times their earlier median).",
            True,
        )
    if not (layers := window.get("layers")):
        return
    steps = step_range(window["first_step"], window["step"])
    gradients = dict(zip(distinct_names(window), layers["gradient_norm"], strict=True))
    if dead := [name for name, norm in gradients.items() if norm == 0]:
        yield Note(f"Dead: {listed(dead)} (a gradient of exactly zero over {steps}).", True)
    # NaN means "no gradient" only in a window where no gradient was itself NaN.
    idle = [name for name, norm in gradients.items() if math.isnan(norm)]
    if idle and window["phase"] != "non-finite":
        yield Note(f"Frozen or unused: {listed(idle)} (no gradient over {steps}).")


def _tightest_bound(run: Run) -> Iterator[Note]:
    bounds = latest_bounds(run)
    usable = [bound for bound in bounds if bound.is_finite and math.isfinite(bound.measured)]
    if usable:
        best = min(usable, key=lambda bound: (bound.measure, bound.value - bound.measured))
        relation = "against" if best.ratio is None else f"{number(best.ratio)} times"
        term = f"; its dominant term is {best.dominant}" if best.dominant else ""
        yield Note(
            f'The tightest bound on the {best.measure} measure is "{best.name}": '
            f"{number(best.value)}, {relation} the measured {number(best.measured)}{term}."
        )
        for bound in bounds:
            if bound.name.startswith("theorem") and bound.measure == best.measure and bound.ratio:
                yield Note(
                    f"The paper's {bound.name} gives {number(bound.value)}, "
                    f"{number(bound.ratio)} times what it bounds."
                )
    elif bounds:
        yield Note("No bound has a finite value on this run.")
