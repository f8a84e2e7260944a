"""A run in words. The terminal, the page and a notebook show the same ones."""

import math
from collections.abc import Iterator
from datetime import timedelta

from nearone.diagnosis import Diagnosis
from nearone.diagnosis.history import History
from nearone.record import Run
from nearone.report.page import Card, Note
from nearone.report.run.layers import distinct_names
from nearone.report.text import counted, listed, number, step_range


def verdict_card(diagnosis: Diagnosis, name: str = "", description: str = "") -> Card:
    findings = [Note(each.text, True, each.kind.capitalize()) for each in diagnosis.findings]
    verdict, lead = diagnosis.verdict, f"Next: {diagnosis.next_step}"
    return Card(name, description, diagnosis.headline, lead, findings, f"var(--{verdict})", verdict)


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


def remarks(run: Run, diagnosis: Diagnosis) -> list[Note]:
    """What else a reader should know. These state facts, and leave judging to the diagnosis."""
    if not (len(run.steps["step"]) or run.windows):
        return [Note("No step has been recorded yet.")]
    texts = [*_skips(run), *_gaps(run), *diagnosis.unchecked]
    if diagnosis.verdict != "broken":
        texts = [*_loss(run), *_frozen(run, diagnosis), *texts]
    return list(map(Note, texts))


def _skips(run: Run) -> Iterator[str]:
    if skipped := [event["step"] for event in run.events if event["kind"] == "skipped step"]:
        yield f"{counted(len(skipped), 'step')} skipped, first at step {skipped[0]:,}."


def _gaps(run: Run) -> Iterator[str]:
    steps = run.steps["step"]
    # If the file of steps was cut short or lost, only the windows show where the run ended.
    ends = [*steps[-1:], *(window["step"] for window in run.windows[-1:])]
    first = steps[0] if len(steps) else run.windows[0]["first_step"]
    if missing := int(max(ends) - first) + 1 - len(steps):
        yield f"The record lacks {counted(missing, 'step')} within its range."


def _loss(run: Run) -> Iterator[str]:
    series = History.of(run).loss
    loss, steps = series.values, series.steps
    if len(loss) == 1:
        yield f"The loss was {number(loss[0])} at step {steps[0]:,}."
    elif len(loss):
        tail = min(max(len(loss) // 20, 1), 500)
        mean = "a mean of " if tail > 1 else ""
        yield (
            f"The loss went from {number(loss[0])} at step {steps[0]:,} to {mean}"
            f"{number(loss[-tail:].mean())} {'over' if tail > 1 else 'at'} "
            f"{step_range(steps[-tail], steps[-1])}."
        )


def _frozen(run: Run, diagnosis: Diagnosis) -> Iterator[str]:
    window = run.windows[-1] if run.windows else {}
    # NaN means "no gradient" only in a window where no gradient was itself NaN.
    if not window.get("layers") or window.get("phase") == "non-finite":
        return
    named = {name for finding in diagnosis.findings for name in finding.tensors}
    norms = zip(distinct_names(window), window["layers"]["gradient_norm"], strict=True)
    if idle := [name for name, norm in norms if math.isnan(norm) and name not in named]:
        steps = step_range(window["first_step"], window["step"])
        yield f"Frozen or unused: {listed(idle)} (no gradient over {steps})."
