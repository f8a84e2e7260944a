"""Judge the learning rate, by weighing what noise costs against what training gains.

The gradient measure g·(θ − θ_s) is negative while the weights descend from θ_s. Where noise makes
them rattle in a basin it is positive, and about twice the loss that the rattling costs.
"""

import math
from dataclasses import dataclass

import numpy as np

from nearone.diagnosis.history import History
from nearone.diagnosis.results import Action, Figure, Finding
from nearone.diagnosis.series import UNKNOWN, Estimate, Series

FEWEST_STEPS = 150
"""At half the peak rate or more. Any rate descends at first."""
SHORTEST_WINDOW = 100
"""In a shorter one the weights have no time to forget θ_s."""


@dataclass(frozen=True)
class Balance:
    """Over the later half of the steps near the peak rate."""

    first: int
    last: int
    steps: int
    measure: Estimate
    fall: Estimate
    """Of the loss, from `first` to `last`."""
    loss: Estimate
    """At `last`."""

    @property
    def noise_cost(self) -> float:
        return self.measure.value / 2

    @property
    def is_held_by_noise(self) -> bool:
        """Whether a decay would gain more than training as long again.

        Each doubling of a run's length gains about as much as the last one did, or less.
        """
        return self.measure.low > 0 and self.noise_cost > self.fall.value

    @property
    def span(self) -> str:
        return f"steps {self.first:,} to {self.last:,}"

    def figures(self) -> tuple[Figure, ...]:
        values = {
            f"Loss due to noise in {self.span}": max(self.noise_cost, 0.0),
            f"Fall of the loss in {self.span}": self.fall.value,
        }
        return tuple(Figure(k, v, exact=False) for k, v in values.items() if math.isfinite(v))


def weigh(history: History, *, is_measure_scaled: bool) -> Balance | None:
    """None if the record does not allow it. Clipping by an unknown factor scales the measure."""
    steps = history.peak_steps
    if len(steps) < FEWEST_STEPS or history.run.info.get("window", 500) < SHORTEST_WINDOW:
        return None
    first, last = int(steps[len(steps) // 2]), int(steps[-1])
    measure = history.at_peak(history.measure).between(first, last)
    if len(measure) < FEWEST_STEPS // 3 or is_measure_scaled:
        return None
    loss, reach = history.at_peak(history.loss), len(steps) // 8
    noise = loss[len(loss) // 4 :].noise()
    then = loss.between(steps[len(steps) // 2 - reach], first).mean(noise)
    now = loss.between(steps[-reach], last).mean(noise) if len(loss) else UNKNOWN
    return Balance(first, last, len(steps), measure.mean(), then.minus(now), now)


def too_low(history: History, balance: Balance) -> Finding | None:
    measure, fall = balance.measure, balance.fall
    if 0 <= balance.loss.value < 0.01 * history.first_loss:
        return None  # as the loss vanishes so does its noise, at any rate
    if _was_slowed_by_spike(history.clipped_norm.between(0, balance.last)):
        return None
    # Early on, a good rate leaves little noise too.
    most = 0.1 if balance.steps >= 2 * FEWEST_STEPS else -0.4
    if fall.low > 0:
        is_sure = measure.value + 2 * measure.error < 2 * max(most, 0) * fall.value
        if measure.value >= most * fall.value or not is_sure:
            return None
        gain = f"the loss fell by about {fall.value:.2g}"
    elif measure.value < -1.5 * measure.error and most > 0 and not fall.high < 0:
        gain = "the weights moved steadily downhill"
    else:
        return None
    # Without any noise the measure is minus the fall since the window's start.
    window_share = min(history.run.info.get("window", 500) / balance.steps, 1)
    is_far_off = measure.high < 0 and not measure.value > -0.4 * window_share * fall.value
    factor = 10 if is_far_off else 3
    text = (
        f"In {balance.span} {gain}, and noise cost next to nothing: larger steps would gain more."
    )
    advice = f"Keep going, at about {factor} times the peak rate."
    remedy = Action("raise rate", advice, factor)
    return Finding("rate too low", None, (), text, "warning", balance.figures(), remedy)


def _was_slowed_by_spike(norm: Series) -> bool:
    """One huge gradient stays in Adam's second moment, and shrinks its steps for long after."""
    values = norm.values[-5000:]
    return len(values) > 20 and bool(values[20:].max() > 20 * np.quantile(values, 0.9))


def too_high(history: History, balance: Balance | None) -> Finding | None:
    if not len(history.peak_steps) or math.isnan(history.first_loss):
        return None
    if text := _set_back_at_first(history) or _set_back_in_warm_up(history):
        remedy = Action("lower rate", "Start again at about 1/10 of the peak rate.", 0.1, step=0)
        return Finding("rate too high", None, (), text, remedy=remedy)
    if not balance or not balance.is_held_by_noise or _was_cut(history.rate):
        return None
    # Any constant rate ends up held by noise, and then wants a decay. It is too high only if the
    # noise is large beside all that the run has gained, or beside both that and what is left.
    cost, level = balance.noise_cost, balance.loss.value
    start = max(history.first_loss, history.loss.between(0, 10).mean(0.0).value)
    noise = history.loss.between(balance.first, balance.last).values.std()
    most_gained = start - level + 2 * noise
    outweighs_gain = cost > most_gained / 2 and cost > 0.03 * abs(level)
    is_large = history.loss.values.min() >= 0 and cost**2 > 0.03 * level * most_gained > 0
    if not (outweighs_gain or is_large):
        return None
    text = (
        f"In {balance.span} noise from large steps added an estimated {cost:.2g} to a loss of "
        f"about {level:.3g}, which is more than those steps gained."
    )
    factor = 0.1 if outweighs_gain else 0.2
    remedy = Action("lower rate", f"Go on at about 1/{1 / factor:.0f} of the peak rate.", factor)
    return Finding("rate too high", None, (), text, "warning", balance.figures(), remedy)


def _set_back_at_first(history: History) -> str | None:
    """The first updates threw the loss up, and it then stayed near its start for a long time."""
    first, early = history.first_loss, history.loss.between(0, 10)
    later = history.loss.between(100, 200)
    if len(early) < 2 or len(later) < 3 or later.mean().value < first - 0.3 * abs(first):
        return None
    peak = early.values.max()
    if peak < max(first, later.mean().value) + max(abs(first), 10 * later.noise()):
        return None
    return (
        f"The first updates drove the loss from {first:.3g} up to {peak:.3g}, and after step 100 "
        f"it was still about {later.mean().value:.3g}."
    )


def _set_back_in_warm_up(history: History) -> str | None:
    """The loss fell while the rate was low, and lost much of that for as long as it was high."""
    steps = history.peak_steps
    warm_up = history.loss.between(0, steps[0] + 5)
    if steps[0] < 5 or len(steps) < FEWEST_STEPS or len(warm_up) < 10:
        return None
    size = max(5, len(warm_up) // 8)
    blocks = warm_up.values[: len(warm_up) // size * size].reshape(-1, size)
    best = Estimate(float(np.median(blocks, axis=1).min()), warm_up.noise() / math.sqrt(size))
    later = history.at_peak(history.loss).between(steps[len(steps) // 2], steps[-1]).mean()
    lost, gained = later.minus(best), history.first_loss - best.value
    if not (lost.low > 0 and lost.value > gained / 3 > 0.015 * abs(best.value)):
        return None
    return (
        f"Early in the warm-up the loss was down to about {best.value:.3g}. Near the peak rate it "
        f"rose to about {later.value:.3g}."
    )


def _was_cut(rate: Series) -> bool:
    """Whether the rate has been lowered at a stroke, and kept so: the remedy has been applied."""
    values = rate.values
    is_cut = (values[1:] < 0.4 * values[:-1]) & (values[:-1] >= values.max() / 2)
    return bool(is_cut.any() and values[-1] < 0.4 * values.max())
