"""Values that are not finite, and divergence."""

import math
from collections import Counter
from typing import Any

import numpy as np

from nearone.breakage import Breakage, BreakageDetector
from nearone.diagnosis.history import History
from nearone.diagnosis.results import Action, Figure, Finding, going_back, listed

# GradScaler halves its scale from 65,536 until the gradients fit, so it may skip 16 in a row.
_MOST_SKIPS_IN_A_ROW = 20
_MOST_SKIPPED_SHARE = 0.05
_FIRST_STEPS = 10


def non_finite(history: History) -> Finding | None:
    """It breaks the run if it reached the weights, or if no step can be taken any more."""
    skips = history.events("skipped step")
    attempts = Counter(event["step"] for event in skips)
    gradients = history.events("non-finite gradient")
    loss_step = _first_non_finite_loss(history)
    if event := next((e for e in gradients if e["step"] not in attempts), None):
        step = event["step"]
        tensors, origin = _origin(event, loss_is_hit=loss_step == step)
        return _broken(step, tensors, f"The gradient was not finite at step {step:,}. {origin}")
    if (count := attempts[step := history.last_step + 1]) > _MOST_SKIPS_IN_A_ROW:
        text = f"Step {step:,} was skipped {count:,} times in a row: no gradient was finite."
        return _broken(step, (), text)
    if since := _loss_not_finite_since(history):
        return _broken(since, (), f"The loss has not been finite since step {since:,}.")

    if event := next(iter(gradients or [e for e in skips if e["tensor"]]), None):
        tensors, origin = _origin(event, loss_is_hit=False)
        text = (
            f"The gradient was not finite at step {event['step']:,}. That step was skipped, so "
            f"the weights are unharmed ({len(skips):,} skipped in all). {origin}"
        )
        return _survived(event["step"], tensors, text, len(skips))
    if len(skips) > _MOST_SKIPS_IN_A_ROW + _MOST_SKIPPED_SHARE * len(history.steps):
        text = f"{len(skips):,} steps were skipped for gradients that were not finite."
        return _survived(None, (), text, len(skips))
    if loss_step and not {loss_step, loss_step + 1} & attempts.keys():
        text = f"The loss was not finite at step {loss_step:,}, and was finite again later."
        return _survived(loss_step, (), text, len(skips))
    return None


def _broken(step: int, tensors: tuple[str, ...], text: str) -> Finding:
    advice = f"{going_back(step - 1)}, and find what overflows or is undefined at step {step:,}."
    remedy = Action("go back", advice, step=step - 1)
    return Finding("non-finite", step, tensors, text, "broken", remedy=remedy)


def _survived(step: int | None, tensors: tuple[str, ...], text: str, skips: int) -> Finding:
    remedy = Action("check", "Keep going, and find what overflows or is undefined in some batches.")
    figures = (Figure("Skipped steps", skips, exact=True),)
    return Finding("non-finite", step, tensors, text, "warning", figures, remedy)


def _first_non_finite_loss(history: History) -> int | None:
    if not history.loss_name:
        return None
    infinite = history.steps[np.isinf(history.run.steps[history.loss_name])][:1].tolist()
    nan = history.run.first_nan.get(history.loss_name)
    return min(infinite if nan is None else [nan, *infinite], default=None)


def _loss_not_finite_since(history: History) -> int | None:
    """A NaN in the column may only mean that nothing was logged, so just the first one is known."""
    if not history.loss_name or not (step := _first_non_finite_loss(history)):
        return None
    if step == history.last_step and history.events("skipped step"):
        return None  # it may be the loss of a batch that was skipped after that step
    later = history.run.steps[history.loss_name][history.steps > step]
    return None if np.isfinite(later).any() else step


def _origin(event: dict[str, Any], *, loss_is_hit: bool) -> tuple[tuple[str, ...], str]:
    """The event's `tensor` is merely the first in the optimizer's order, so it is not blamed."""
    if layers := event.get("layers"):
        pairs = zip(layers["name"], layers["gradient_norm"], strict=True)
        hit = tuple(name for name, norm in pairs if not math.isfinite(norm))
        if 0 < len(hit) < len(layers["name"]):
            return hit, f"Of {len(layers['name'])} tensors it hit only {listed(hit)}."
        if hit:
            return (), "Every gradient was hit, so it began in the forward pass or the loss."
    if loss_is_hit:
        return (), "The loss was hit too, so it began in the forward pass or the loss."
    return (), "The record does not show where it began."


def diverged(history: History, *, ended_by_overflow: bool) -> list[Finding]:
    """The divergence, followed by the rate if the record points to it as the cause."""
    detector = BreakageDetector()
    detector.add_losses(history.loss.steps, history.loss.values)
    # The norms count only where the loss is missing, and leaving them out halves the time.
    if (
        ended_by_overflow
        or len(history.loss.between(history.last_step - 20, history.last_step)) < 2
    ):
        detector.add_gradient_norms(history.gradient_norm.steps, history.gradient_norm.values)
    rise = detector.divergence(ended_by_overflow=ended_by_overflow)
    if not rise or (not ended_by_overflow and _is_cost_of_restart(history, rise)):
        return []
    seen = history.loss if rise.quantity == "loss" else history.gradient_norm
    earlier = seen.between(0, rise.step - 1)
    last_good = int(earlier.steps[-1]) if len(earlier) else rise.step - 1
    step, cause, remedy = _cause(history, rise, last_good)
    figures = (
        Figure(f"The {rise.quantity} before", rise.before, exact=False),
        Figure(f"The highest {rise.quantity}", rise.peak, exact=True),
    )
    findings = [Finding("diverged", step, (), str(rise), "broken", figures, remedy)]
    if cause:
        findings.append(Finding("rate too high", None, (), cause, remedy=remedy))
    return findings


def _is_cost_of_restart(history: History, rise: Breakage) -> bool:
    """A restart gives back what the decay had gained, but it keeps most of the rest."""
    is_kept = history.loss.latest(0.02).value < (history.first_loss + rise.before) / 2
    is_restart = history.follows_restart(np.array([rise.step]))[0]
    return bool(rise.quantity == "loss" and is_kept and is_restart)


def _cause(history: History, rise: Breakage, last_good: int) -> tuple[int, str | None, Action]:
    """The step at which it began, what shows that the rate did it, and the remedy."""
    rate = history.rate.between(0, rise.step)
    settled = rate.between(0, last_good - _FIRST_STEPS).values
    if len(settled) > _FIRST_STEPS and (usual := settled.max()) > 0:
        recent = rate.between(last_good - _FIRST_STEPS, rise.step)
        jumps = np.flatnonzero(recent.values[1:] > 3 * np.maximum(recent.values[:-1], usual)) + 1
        if len(jumps):
            step, jumped = int(recent.steps[jumps[0]]), float(recent.values[jumps[0]])
            before = float(recent.values[jumps[0] - 1]) or float(usual)
            cause = f"At step {step:,} the rate jumped from {before:.3g} to {jumped:.3g}."
            advice = f"{going_back(step - 1)}, and keep the rate at {before:.3g}."
            return step, cause, Action("go back", advice, before / jumped, step=step - 1)
    if rise.step <= _FIRST_STEPS:
        factor = 0.01 if rise.peak > 1e4 * abs(rise.before) else 0.1
        advice = f"Start again at about 1/{1 / factor:.0f} of the rate, with a warm-up."
        cause = f"The very first updates drove the {rise.quantity} up."
        return rise.step, cause, Action("lower rate", advice, factor, step=0)
    # A rise is noticed late, so a warm-up that has only just ended counts too.
    loss = history.loss.between(0, rise.step)
    still_good = loss.steps[(loss.values <= rise.before) & (rise.quantity == "loss")][-1:]
    earlier = rate.between(0, min([rise.step / 2, *still_good])).values
    if len(earlier) and rate.values.max() > 1.2 * earlier.max():
        cause = f"The {rise.quantity} rose as the warm-up took the rate to {rate.values.max():.3g}."
        advice = "Start again at about 1/10 of the peak rate."
        return rise.step, cause, Action("lower rate", advice, 0.1, step=0)
    step = max(last_good - 1, 0)  # a step's loss is that of the weights before it
    advice = f"{going_back(step)}, and go on at about 1/3 of the rate, with gradient clipping."
    return rise.step, None, Action("go back", advice, 1 / 3, step=step)
