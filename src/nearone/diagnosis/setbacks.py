"""Signs in the early course of the loss that the rate is too high."""

import math

import numpy as np

from nearone.diagnosis.history import History
from nearone.diagnosis.results import Action, Finding

_STRETCH = 100
"""Steps. A loss that is high for most of them is more than a passing upset."""


def setback(history: History) -> Finding | None:
    if not len(history.peak_steps) or math.isnan(history.first_loss):
        return None
    return at_first(history) or _in_warm_up(history) or _before_learning(history)


def at_first(history: History) -> Finding | None:
    """The first updates threw the loss up by far more than the next hundred then gained."""
    first, early = history.first_loss, history.loss.between(0, 10)
    later = history.loss.between(100, 200)
    level = later.mean().value
    if len(early) < 2 or len(later) < 3 or level < first - 0.3 * abs(first):
        return None
    peak = early.values.max()
    if peak - max(first, level) < max(3 * (first - level), 0.2 * abs(first), 10 * later.noise()):
        return None
    return _start_again(
        f"The first updates drove the loss from {first:.3g} up to {peak:.3g}, and after step 100 "
        f"it was still about {level:.3g}."
    )


def _in_warm_up(history: History) -> Finding | None:
    """The loss was lower early in the warm-up than for a long stretch near the peak rate.

    A warm-up tries each rate in turn. What a later decay wins back does not undo that evidence.
    """
    steps = history.peak_steps
    warm_up = history.loss.between(0, steps[0] + 5)
    if steps[0] < 5 or len(steps) < _STRETCH or len(warm_up) < 10:
        return None
    size = max(5, len(warm_up) // 8)
    best = float(np.median(warm_up.blocks(size), axis=1).min())
    at_peak = history.peak_loss
    stretches = at_peak.between(0, steps[_STRETCH - 1]), at_peak[len(at_peak) // 2 :]
    level = max((float(np.median(each.values)) for each in stretches if each), default=math.nan)
    gained = history.first_loss - best
    matters = gained / 3 if gained > 0.05 * abs(best) else 0.2 * abs(best)
    if not level - best > max(matters, 3 * warm_up.noise() / math.sqrt(size)):
        return None
    return _start_again(
        f"Early in the warm-up the loss was about {best:.3g}. Near the peak rate it rose to about "
        f"{level:.3g}."
    )


def _before_learning(history: History) -> Finding | None:
    """The loss had not fallen, and then blew up for longer than a bad batch would explain."""
    first, loss, size = history.first_loss, history.peak_loss[: 5 * _STRETCH], 20
    medians = np.median(loss.blocks(size), axis=1)
    is_high = medians > first + max(abs(first), 10 * loss.noise())
    if not is_high.any() or (at := int(is_high.argmax())) < 2:
        return None
    if medians[:at].min() < first - 0.1 * abs(first):
        return None
    return _start_again(
        f"The loss stayed near its start of {first:.3g}, and then blew up to about "
        f"{medians[at]:.3g} around step {loss.steps[at * size]:,}."
    )


def _start_again(text: str) -> Finding:
    remedy = Action("lower rate", "Start again at about 1/10 of the peak rate.", 0.1, step=0)
    return Finding("rate too high", None, (), text, remedy=remedy)
