"""A training loss that does not fall, and a validation loss that rises."""

import math

import numpy as np

from nearone.diagnosis.history import History
from nearone.diagnosis.rate import FEWEST_STEPS, Balance
from nearone.diagnosis.results import Action, Figure, Finding, listed
from nearone.diagnosis.series import Estimate, Series

_STILL_STEPS = 25
_SETTLING_STEPS = 25, 100
"""With nothing to learn, a model still learns the targets' mean, and to ignore its inputs."""


def not_learning(
    history: History, balance: Balance | None, dead: tuple[str, ...]
) -> Finding | None:
    """`dead` has the tensors without a gradient, if they are most of the model."""
    if stuck := _stuck(history):
        step, text, advice = stuck
        return Finding("not learning", step, (), text, remedy=Action("check", advice))
    if dead and not _fell_lately(history.loss):
        text = (
            f"Most tensors get no gradient ({listed(dead)}), as when every ReLU of a layer has "
            "died or the graph is cut."
        )
        advice = (
            "Find what stops the gradient; if the units have died, start again at a lower rate."
        )
        return Finding("not learning", None, dead, text, remedy=Action("check", advice))
    if not (since := _flat_since(history)) or _has_a_fit(history, balance):
        return None
    level = history.loss.latest().value
    text = (
        f"The loss has stayed at about {level:.3g} since step {since}, although the weights move."
    )
    advice = "Check that the targets match the inputs, and that the model can fit a single batch."
    figures = (Figure("The loss", level, exact=False),)
    return Finding("not learning", None, (), text, "warning", figures, Action("check", advice))


def _stuck(history: History) -> tuple[int, str, str] | None:
    """Since when the weights have not moved at all, why, and what to check."""
    still = _zero_since(history.update_norm) or _zero_since(history.clipped_norm)
    if not still or history.loss.latest().value == 0:
        return None
    if _zero_since(history.rate):
        if history.rate.values.max() > 0 and history.last_step - still < 0.1 * history.last_step:
            return None  # a schedule that ends a little early
        return still, f"The rate has been 0 since step {still:,}.", "Check the rate's schedule."
    if since := _zero_since(history.clipped_norm):
        advice = (
            "Check that the loss depends on the weights, and that zero_grad is not called late."
        )
        return since, f"Every gradient has been zero since step {since:,}.", advice
    if len(history.rate) and history.rate.values[-1] < history.rate.values.max() / 2:
        return None  # the end of a decay
    advice = "Check the rate and the weights' precision: the updates may be rounded away."
    return still, f"The weights have not changed since step {still:,}.", advice


def _zero_since(series: Series) -> int | None:
    others = np.flatnonzero(series.values)
    start = others[-1] + 1 if len(others) else 0
    return int(series.steps[start]) if len(series) - start >= _STILL_STEPS else None


def _fell_lately(loss: Series) -> bool:
    half = loss[len(loss) // 2 :]
    return half[: len(half) // 2].mean().minus(half[len(half) // 2 :].mean()).low > 0


def _flat_since(history: History) -> int | None:
    """The early step after which neither the training nor a validation loss has fallen."""
    if math.isnan(history.first_loss) or len(history.peak_steps) < FEWEST_STEPS:
        return None
    settled = int(min(history.peak_steps[0], 50) + np.clip(history.last_step / 8, *_SETTLING_STEPS))
    if len(loss := history.loss.between(settled, history.last_step)) < 12:
        return None
    fall, size = _fall(loss), abs(loss.latest(0.25).value)
    if fall.low > min(0.005 * size, loss.noise()):
        return None
    # A fall that noise merely hides is not shown to be absent. Validation has no batch noise.
    is_shown = fall.value + 2 * fall.error < 0.06 * size
    for validation in history.validation.values():
        if len(later := validation.between(settled, history.last_step)) > 1:
            fall = _fall(later)
            if fall.value > np.fmax(0.02 * size, 2 * fall.error):
                return None
            is_shown |= fall.value + 2 * fall.error < 0.06 * size
    return settled if is_shown else None


def _fall(loss: Series) -> Estimate:
    """From the first quarter to the last."""
    part, noise = max(len(loss) // 4, 1), loss.noise()
    return loss[:part].mean(noise).minus(loss[-part:].mean(noise))


def _has_a_fit(history: History, balance: Balance | None) -> bool:
    """Whether a flat loss is that of a model that learnt all it could at once, as fine-tunes do."""
    first, level = history.first_loss, history.loss.latest(0.25).value
    if first - level > 0.5 * abs(first):
        return True
    # Learning the targets' mean takes few steps. A large gain that took longer is more than that.
    at = min(history.peak_steps[0], 50) + _SETTLING_STEPS[0]
    left = history.loss.between(at, at + 20).mean().low - level
    if first - level > 0.2 * abs(first) and left > 0.02 * abs(level):
        return True
    start = history.loss.between(0, 5)
    if len(start) == 5 and start.mean(0.0).value - level < 0.03 * abs(level):
        return False
    # A fit is sensitive to the weights. A model that ignores its inputs has stopped being so:
    # noise in its weights costs nothing, or its gradients have shrunk.
    norm = history.gradient_norm
    if norm.latest(0.25).value < 0.5 * norm.between(0, 5).mean(0.0).value:
        return False
    return balance is None or balance.noise_cost >= 0.005 * abs(level)


def overfitting(history: History) -> Finding | None:
    for name, validation in history.validation.items():
        if found := _rising(history, name, validation) or _memorised(history, name, validation):
            return found
    return None


def _memorised(history: History, name: str, validation: Series) -> Finding | None:
    """Little of the training's gain carries over. Validation need never have risen to show that."""
    if not validation:
        return None
    first, last = history.first_loss, float(validation.values[-1])
    now = history.loss.between(0, validation.steps[-1]).latest().value
    gain, carried_over = first - now, first - validation.values[-3:].min()
    if not (gain > 0.8 * abs(first) and carried_over < gain / 3):
        return None
    if last < validation.values[0] - 0.2 * abs(validation.values[0]):
        return None  # it falls too, and may just be on another scale
    text = f"The training loss fell from {first:.3g} to about {now:.2g}, but {name} is {last:.3g}."
    advice = "Check that both losses measure the same; if so, add data or regularise."
    figures = (Figure(f"The last {name}", last, exact=True),)
    return Finding("overfitting", None, (), text, "warning", figures, Action("check", advice))


def _rising(history: History, name: str, validation: Series) -> Finding | None:
    if len(validation) < 3:
        return None
    values, at = validation.values, int(validation.values.argmin())
    best, step, last = float(values[at]), int(validation.steps[at]), float(values[-1])
    # Second differences leave out a steady rise.
    noise = 0.6 * np.median(np.abs(np.diff(values, 2))) if len(values) >= 8 else 0.0
    noise = noise or 0.02 * abs(best)  # a guess, where there are too few values to show it
    margin = max(0.03 * abs(best), 0.02 * (values[0] - best), 5 * noise)
    if at > len(values) - 3 or min(values[-2:]) < best + margin / 2 or last < best + margin:
        return None
    text = f"{name} was lowest at step {step:,}, at {best:.3g}, and has risen to {last:.3g}"
    if loss := history.loss:
        # If the training loss rose too, as after a restart of the rate, it is not overfitting.
        since = loss.between(step - 10, validation.steps[-1])
        part = max(len(since) // 5, 1)
        noise = np.nan_to_num(since.noise() if len(since) >= 10 else 0.0)
        then, now = since[:part].mean(noise), since[-part:].mean(noise)
        if len(near := since.between(0, step + 10)) >= 10:
            then = min(then, near.mean())
        fall = then.minus(now)
        is_memorised = 0 <= now.value < 0.01 * history.first_loss
        if not (fall.value > 2 * fall.error or is_memorised):
            return None
        text += f", while the training loss went from about {then.value:.3g} to {now.value:.3g}."
    elif _rate_rose(history.rate, step):
        return None
    else:
        text += ". No training loss was logged to confirm that it went on falling."
    advice = f"Stop, and use the weights of step {step:,}; to do better, add data or regularise."
    figures = Figure(f"The best {name}", best, True), Figure(f"The last {name}", last, True)
    remedy = Action("go back", advice, step=step)
    return Finding("overfitting", step, (), text, "warning", figures, remedy)


def _rate_rose(rate: Series, step: int) -> bool:
    since = rate.between(step, rate.steps[-1]).values if len(rate) else rate.values
    return len(since) > 0 and bool(since[-1] > 1.5 * since[0])
