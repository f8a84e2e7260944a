"""Judge the learning rate, by weighing what noise costs against what training gains.

The gradient measure g·(θ − θ_s) is negative while the weights descend from θ_s. Where noise makes
them rattle in a basin it is positive, and about twice the loss that the rattling costs.
"""

import math
from dataclasses import dataclass

import numpy as np

from nearone.diagnosis import motion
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


def weigh(history: History) -> Balance | None:
    """None if the record does not allow it."""
    steps = history.peak_steps
    if len(steps) < FEWEST_STEPS or history.run.info.get("window", 500) < SHORTEST_WINDOW:
        return None
    first, last = int(steps[len(steps) // 2]), int(steps[-1])
    measure = history.at_peak(history.measure.between(first, last))
    if len(measure) < FEWEST_STEPS // 3:
        return None
    loss, reach = history.peak_loss, len(steps) // 8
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
    # Without noise the measure is negative at any rate that works, so this must tell instead.
    if motion.agreement(history, balance.first, balance.last) < 0.5 or fall.high < 0:
        return None
    # The measure is twice the cost of noise, less the fall since the window's start.
    descent = 0.4 * min(history.run.info.get("window", 500) / balance.steps, 1) * fall.value
    is_early = balance.steps < 2 * FEWEST_STEPS  # then a good rate leaves little noise too
    is_drifting = (
        not is_early
        and measure.value < 2 * measure.error
        and motion.drift(history, (balance.first + balance.last) // 2) > 1.1
    )
    if fall.low > 0:
        most = 0.0 if is_early else 0.1 * fall.value
        is_quiet = measure.value + descent < most and measure.value + 2 * measure.error < 2 * most
        gain = f"the loss fell by about {fall.value:.2g}"
    else:
        is_quiet = not is_early and measure.value < -1.5 * measure.error
        gain = "the weights moved steadily in one direction"
    if not (is_quiet or is_drifting):
        return None
    factor = 10 if measure.high < 0 and not measure.value > -descent else 3
    text = (
        f"In {balance.span} {gain}, and noise cost next to nothing: larger steps would gain more."
    )
    advice = f"Keep going, at about {factor} times the peak rate."
    if not history.loss:  # a network that a high rate has wrecked can drift steadily too
        text = f"In {balance.span} {gain}: if the loss is falling, larger steps would gain more."
        advice = f"If the loss is falling, keep going at about {factor} times the peak rate."
    remedy = Action("raise rate", advice, factor)
    return Finding("rate too low", None, (), text, "warning", balance.figures(), remedy)


def _was_slowed_by_spike(norm: Series) -> bool:
    """One huge gradient stays in Adam's second moment, and shrinks its steps for long after."""
    values = norm.values[-5000:]
    return len(values) > 20 and bool(values[20:].max() > 8 * np.quantile(values, 0.9))


def too_high(history: History, balance: Balance | None) -> Finding | None:
    if not balance or not balance.is_held_by_noise or _was_cut(history.rate):
        return None
    if math.isnan(history.first_loss):
        return None
    # Any constant rate ends up held by noise, and then wants a decay. It is too high only if the
    # noise is large beside all that the run has gained, or beside both that and what is left.
    cost, level = balance.noise_cost, balance.loss.value
    start = max(history.first_loss, history.loss.between(0, 10).mean(0.0).value)
    noise = history.loss.between(balance.first, balance.last).values.std()
    most_gained = start - level + 2 * noise
    outweighs_gain = cost > most_gained / 2 and cost > 0.03 * abs(level)
    # Half as much will do if the run met that floor early, and has spent most of its steps on it.
    early = history.peak_loss.between(0, history.peak_steps[balance.steps // 4])
    is_long_stalled = early[len(early) // 2 :].mean().minus(balance.loss).value < cost
    least = 0.03 / 4 if is_long_stalled else 0.03
    is_large = history.loss.values.min() >= 0 and cost**2 > least * level * most_gained > 0
    if not (outweighs_gain or is_large):
        return None
    text = (
        f"In {balance.span} noise from large steps added an estimated {cost:.2g} to a loss of "
        f"about {level:.3g}, which is more than those steps gained."
    )
    factor = 0.1 if outweighs_gain else 0.2
    remedy = Action("lower rate", f"Go on at about 1/{1 / factor:.0f} of the peak rate.", factor)
    return Finding("rate too high", None, (), text, "warning", balance.figures(), remedy)


def _was_cut(rate: Series) -> bool:
    """Whether the rate has been lowered at a stroke, and kept so: the remedy has been applied."""
    values = rate.values
    is_cut = (values[1:] < 0.4 * values[:-1]) & (values[:-1] >= values.max() / 2)
    return bool(is_cut.any() and values[-1] < 0.4 * values.max())
