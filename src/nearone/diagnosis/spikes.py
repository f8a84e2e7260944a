"""Steps at which the loss or the gradient's norm leapt far out of its recent range."""

import math

import numpy as np

from nearone.diagnosis.history import History
from nearone.diagnosis.results import Action, Figure, Finding, going_back
from nearone.diagnosis.series import Floats, Series, Steps

_BLOCK = 20
_FIRST_STEPS = 10
"""Without a warm-up the loss often leaps in these, and the run is none the worse."""
_MOST_REPORTED = 3


def spikes(history: History) -> list[Finding]:
    """The largest ones, and the last if the run has not recovered from it."""
    found = [_loss_spikes(history.loss), _norm_spikes(history.gradient_norm)]
    steps, sizes = (np.concatenate(parts) for parts in zip(*found, strict=True))
    order = np.argsort(steps, kind="stable")
    order = order[(steps[order] > _FIRST_STEPS) & ~history.follows_restart(steps[order])]
    if not len(order):
        return []
    steps, sizes = steps[order], sizes[order]
    # A loss that is logged seldom shows a spike later than the gradient does.
    gap = _BLOCK + (np.median(np.diff(history.loss.steps)) if len(history.loss) > 1 else 0)
    starts = np.flatnonzero(np.r_[True, np.diff(steps) > gap])
    firsts, lasts = steps[starts], np.maximum.reduceat(steps, starts)
    largest = np.argsort(-np.maximum.reduceat(sizes, starts), kind="stable")[:_MOST_REPORTED]
    findings: list[Finding] = []
    for index in dict.fromkeys([*largest, len(starts) - 1]):
        others = len(starts) - 1 if not findings else 0
        finding = _describe(history, int(firsts[index]), int(lasts[index]), others)
        if index in largest or finding.remedy:
            findings.append(finding)
    return sorted(findings, key=lambda finding: finding.remedy is None)


def spike_at(history: History, step: int) -> Finding | None:
    """The one with which a divergence began, if it began with one."""
    steps = np.r_[_loss_spikes(history.loss)[0], _norm_spikes(history.gradient_norm)[0]]
    near = steps[(step - _FIRST_STEPS <= steps) & (steps <= step)]
    if not len(near):
        return None
    text, tensors, figures = _leap(history, int(near.min()), int(near.max()))
    text += " The divergence began with it."
    return Finding("spike", int(near.min()), tensors, text, "warning", figures)


def _recent_range(series: Series) -> tuple[Floats, Floats]:
    """For each value, the median and the upper end of the two blocks before its own."""
    ordered = np.sort(series.blocks(_BLOCK))
    middle, upper = ordered[:, _BLOCK // 2], ordered[:, -3]
    block = np.arange(len(series)) // _BLOCK
    previous, earlier = (block - 1).clip(0), (block - 2).clip(0)
    return middle[previous], np.maximum(upper[previous], upper[earlier])


def _loss_spikes(loss: Series) -> tuple[Steps, Floats]:
    """Their steps, and their sizes over the least that counts."""
    if len(loss) < _BLOCK:
        return loss.steps[:0], np.empty(0)
    middle, upper = _recent_range(loss)
    # A loss near zero varies by large factors, which matter little beside what the run has gained.
    matters = np.maximum(0.2 * np.abs(middle), 0.25 * (middle[0] - middle))
    sizes = (loss.values - middle) / np.maximum(10 * (upper - middle), matters)
    return loss.steps[sizes > 1], sizes[sizes > 1]


def _norm_spikes(norm: Series) -> tuple[Steps, Floats]:
    if len(norm) < _BLOCK:
        return norm.steps[:0], np.empty(0)
    middle, upper = _recent_range(norm)
    sizes = norm.values / np.maximum(8 * upper, 3 * middle[0])
    is_spike = (sizes > 1) & (upper > 0)
    return norm.steps[is_spike], sizes[is_spike]


def _describe(history: History, first: int, last: int, others: int) -> Finding:
    text, tensors, figures = _leap(history, first, last)
    outcome, remedy = _recovery(history, first, last)
    text += f" {outcome}"
    if others:
        text += f" The run has {others:,} other spike{'s' * (others > 1)}."
    return Finding("spike", first, tensors, text, "warning", figures, remedy)


def _leap(
    history: History, first: int, last: int
) -> tuple[str, tuple[str, ...], tuple[Figure, ...]]:
    parts, figures = [], []
    is_hidden = history.clipping and not history.clipping.usual_norm
    norm = "gradient norm after clipping" if is_hidden else "gradient norm"
    for name, series in ("loss", history.loss), (norm, history.gradient_norm):
        before, during = series.between(0, first - 1)[-2 * _BLOCK :], series.between(first, last)
        if len(before) and len(during) and (peak := during.values.max()) > before.values.max():
            usual = float(np.median(before.values))
            if name == "loss" or peak > 1.5 * usual:
                parts.append(f"the {name} leapt from about {usual:.3g} to {peak:.3g}")
                figures += [Figure(f"The usual {name}", usual, exact=False)]
                figures += [Figure(f"The highest {name}", float(peak), exact=True)]
    text = f"At step {first:,} {', and '.join(parts) or 'the run left its usual range'}."
    if tensors := _largest_in(history, first, last):
        text += f" It was largest in {tensors[0]}."
    return text, tensors, tuple(figures)


def _largest_in(history: History, first: int, last: int) -> tuple[str, ...]:
    for event in history.events("gradient spike"):
        if first <= event["step"] <= last:
            return (event["tensor"],) if event.get("tensor") else ()
    return ()


def _recovery(history: History, first: int, last: int) -> tuple[str, Action | None]:
    has_loss = len(history.loss.between(0, first - 1)) >= 3
    name, series = ("loss", history.loss) if has_loss else ("gradient norm", history.gradient_norm)
    before = series.between(0, first - 1)[-2 * _BLOCK :]
    after = series.between(last + 1, history.last_step)
    if len(after) < 5 or len(before) < 3:
        return "It is too early to tell whether the run recovers.", None
    usual, now = before.mean(), after.latest().value
    # Means of many values, and a margin of their error: single noisy values often dip that far.
    size = min(_BLOCK, len(after))
    error = math.hypot(usual.error, before.noise() / math.sqrt(size))
    margin = max(error, 0.02 * abs(usual.value)) if has_loss else 2 * usual.value
    means = after.blocks(size).mean(axis=1)
    is_back = means <= usual.value + margin
    # One low block proves nothing unless the blocks that follow are about as low.
    following = np.r_[means[1:], means[-1]] + np.r_[means[2:], means[-1], means[-1]][: len(means)]
    is_back &= following / 2 <= usual.value + 2 * margin
    if is_back.any():
        step = after.steps[size * (is_back.argmax() + 1) - 1]
        return f"The run recovered: by step {step:,} the {name} was back at its level.", None
    text = f"The run has not recovered: the {name} is about {now:.3g}, against {usual.value:.3g}."
    is_clearly_worse = after[len(after) // 2 :].mean(before.noise()).minus(usual).low > 0
    if history.last_step - last < 5 * _BLOCK or not is_clearly_worse:
        return text.replace("recovered", "recovered yet"), None
    step = int(before.steps[-1]) - 1  # a step's loss is that of the weights before it
    advice = f"{going_back(step)}, and skip the batches around step {first:,} or clip gradients."
    return text, Action("go back", advice, step=step)
