"""Run the checks, keep the findings that agree, and choose one next step."""

import math
from collections.abc import Iterator
from dataclasses import replace
from os import PathLike
from typing import Protocol

import numpy as np

from nearone.diagnosis import failures, layers, learning, rate
from nearone.diagnosis.clipping import often_clipped
from nearone.diagnosis.history import History
from nearone.diagnosis.outlook import outlook
from nearone.diagnosis.results import Action, Diagnosis, Figure, Finding
from nearone.diagnosis.setbacks import at_first, setback
from nearone.diagnosis.spikes import spike_at, spikes
from nearone.record import Run, load_run


class HasSnapshot(Protocol):
    def snapshot(self) -> Run: ...


def diagnose(run: Run | HasSnapshot | str | PathLike[str]) -> Diagnosis:
    """Say how a run is going, what is wrong with it, and what to do next.

    Args:
        run: a `Run`, the folder of a record, or a `Monitor`. Every step so far counts.
    """
    if isinstance(run, (str, PathLike)):
        run = load_run(run)
    elif not isinstance(run, Run):
        if not hasattr(run, "snapshot"):
            raise TypeError(
                f"diagnose takes a Run, a record's folder or a Monitor; got {type(run).__name__}."
            )
        run = run.snapshot()
    with np.errstate(all="ignore"):
        return _diagnose(History.of(run))


def _diagnose(history: History) -> Diagnosis:
    overflow = failures.non_finite(history)
    overflow_step = overflow.step if overflow and overflow.severity == "broken" else None
    finite = history.before(overflow_step) if overflow_step else history
    divergence = failures.diverged(finite, ended_by_overflow=overflow_step is not None)
    balance = None
    if overflow_step or divergence:
        findings = _of_broken_run(finite, overflow, divergence)
    elif not len(history.steps):
        remedy = Action("check", "Look again once the optimizer has taken a step.")
        findings = [Finding("no steps", None, (), "There is nothing to judge.", remedy=remedy)]
    else:
        balance = rate.weigh(history)
        findings = _of_intact_run(history, balance, overflow)

    remedies = (finding.remedy for finding in findings if finding.remedy)
    action = next(remedies, None) or outlook(history, balance)
    is_broken = any(finding.severity == "broken" for finding in findings)
    return Diagnosis(
        "broken" if is_broken else "warning" if findings else "healthy",
        action.text,
        tuple(findings),
        action,
        tuple(_figures(history, None if is_broken else balance, is_broken)),
        () if is_broken else tuple(_unchecked(history, balance, findings)),
    )


def _of_broken_run(
    history: History, overflow: Finding | None, divergence: list[Finding]
) -> list[Finding]:
    """Only what led up to the failure, or came of it. The usual measures mean nothing after it."""
    runaway, trigger, dead_network = layers.runaway_layer(history), None, None
    collapse, rate_to_blame = next(iter(divergence), None), divergence[1:]
    earlier = history
    if collapse and (step := collapse.step):
        earlier = history.before(step - 10)
        if not rate_to_blame:
            trigger = spike_at(history, step)
            # A slow rise is noticed long after the rate began to do harm.
            high = (
                setback(earlier) or at_first(history) or rate.too_high(earlier, rate.weigh(earlier))
            )
            rate_to_blame = [high] if high else []
            if high and high.remedy and high.remedy.step == 0:
                collapse = replace(collapse, remedy=high.remedy)
        if rate_to_blame and collapse.remedy and collapse.remedy.step == 0:
            runaway = runaway or layers.layer_with_high_rate(history)
        if runaway:  # that layer's rate is to blame, and not the others'
            collapse, rate_to_blame = replace(collapse, remedy=runaway.remedy), []
        dead, is_most = layers.without_gradient(history)
        if is_most and not (overflow and overflow.severity == "broken"):
            dead_network = learning.not_learning(history, None, dead)
    found = [
        collapse,
        overflow,
        runaway,
        *rate_to_blame,
        trigger,
        dead_network,
        learning.overfitting(earlier),
        *spikes(earlier),
    ]
    return sorted(filter(None, found), key=lambda finding: finding.severity != "broken")


def _of_intact_run(
    history: History,
    balance: rate.Balance | None,
    overflow: Finding | None,
) -> list[Finding]:
    """Worst first, with a cause before its effects."""
    dead, is_most = layers.without_gradient(history)
    runaway, leaps = layers.runaway_layer(history), spikes(history)
    overfit = learning.overfitting(history)
    lasting = [spike for spike in leaps if spike.remedy]
    stalled = learning.not_learning(history, balance, dead if is_most else ())

    # Each of these distorts the balance of noise and gain, and would be mistaken for the rate.
    high = low = None
    if not (runaway or overfit):
        high = setback(history) or rate.too_high(history, None if lasting else balance)
    if high and (runaway := layers.layer_with_high_rate(history)):
        high = None
    if balance and not (runaway or overfit or high or lasting or is_most):
        # A flat loss is put down to a low rate only if the weights clearly go downhill.
        is_clear = balance.measure.value < -5 * balance.measure.error
        low = rate.too_low(history, balance) if is_clear or not stalled else None
    if stalled and stalled.step:  # the weights do not move at all
        low = None
    elif stalled and not stalled.tensors and (low or overfit or (lasting and not high)):
        stalled = None  # a flat loss, which those explain
    if high and leaps:  # such a rate explains its own spikes
        first = min(spike.step or 0 for spike in leaps)
        effect = f"Such a rate also causes spikes, as at step {first:,}."
        high = replace(high, text=f"{high.text} {effect}")
        leaps = lasting = []
    found = [
        runaway,
        high,
        *lasting,
        stalled,
        overfit,
        None if stalled and is_most else layers.dead_layer(dead),
        overflow,
        low,
        *(spike for spike in leaps if not spike.remedy),
        often_clipped(history.clipping),
    ]
    return list(filter(None, found))


def _figures(history: History, balance: rate.Balance | None, is_broken: bool) -> Iterator[Figure]:
    yield Figure("Steps", history.last_step, exact=True)
    if history.loss and not is_broken:
        yield Figure("Loss now", history.loss.latest(0.05).value, exact=False)
    if balance:
        yield from balance.figures()
    if history.clipping:
        yield history.clipping.figure()
    if skips := history.events("skipped step"):
        yield Figure("Skipped steps", len(skips), exact=True)


def _unchecked(
    history: History, balance: rate.Balance | None, findings: list[Finding]
) -> Iterator[str]:
    if not history.loss:
        yield "The loss was not checked: that takes monitor.log(loss=...)."
    elif math.isnan(history.first_loss):
        yield "A rate that is too high may be missed: no loss was logged in the first 50 steps."
    if not history.validation:
        yield "Overfitting was not checked: that takes monitor.log(val_loss=...)."
    if balance or any(finding.kind == "rate too high" for finding in findings):
        return
    if len(history.peak_steps) < rate.FEWEST_STEPS:
        need = f"{rate.FEWEST_STEPS} steps at half the peak rate or more, and the warm-up's end"
    elif history.run.info.get("window", 500) < rate.SHORTEST_WINDOW:
        need = f"a Monitor with a window of {rate.SHORTEST_WINDOW} steps or more"
    else:
        need = "the gradient measure, and the norm before any clipping"
    yield f"The rate was not judged: that takes {need}."
