"""The rate, the betas and the bias corrections at each step.

All of it is evaluated in float64, and a beta leaves here only as its gap 1 - β. A β close to one
rounds to one in float32, while its gap keeps full precision.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from nearone.arrays import Array, Namespace

Correction = Literal["power", "product", "none"]

FLOAT32_WHOLE_NUMBERS = 2.0**24


class Settings(NamedTuple):
    """The numbers of one parameter group. They can change at any step without recompiling."""

    lr: Array = 0.0
    beta1: Array = 0.0
    beta2: Array = 0.0
    eps: Array = 0.0
    weight_decay: Array = 0.0
    lr_power: Array = 0.0
    beta1_power: Array = 0.0
    beta2_power: Array = 0.0
    lr_decay: Array = 0.0
    dampening: Array = 0.0
    gradient_scale: Array = 1.0


class Coefficients(NamedTuple):
    """The numbers of one step of one tensor."""

    alpha: Array
    gap1: Array
    """1 - β1"""
    gap2: Array
    """1 - β2"""
    c: Array
    """The bias correction of m."""
    q: Array
    """The bias correction of v."""
    eps: Array
    weight_decay: Array
    inflow: Array
    """The share of the gradient that enters a heavy-ball buffer."""
    gradient_scale: Array
    tick: Array
    """The step count, wrapped so that float32 holds it exactly."""


@dataclass(frozen=True)
class Schedule:
    """Which laws turn `Settings` into `Coefficients`.

    With t the step count from 1, and k = max(t - 1, 1) the paper's index:

    - α = lr / k^a / (1 + (t - 1) lr_decay)
    - β1 is constant, or "rising": 1 - k^-b1
    - β2 is constant, "rising": (1 - k^-b2)^(1/t), or "generic": 1 - (1 - beta2) / t^b2
    - the corrections are 1 - β^t ("power"), one minus the product of the betas so far, or 1
    """

    beta1: Literal["constant", "rising"] = "constant"
    beta2: Literal["constant", "rising", "generic"] = "constant"
    correction: Correction = "none"
    rate_from_one: bool = False
    """Whether the rate falls with t in place of k."""

    @property
    def counters(self) -> tuple[str, ...]:
        """The scalars that a tensor carries from step to step, by their state keys."""
        products = ("bias_correction1", "bias_correction2") if self.correction == "product" else ()
        return ("step", *products)

    def advance(
        self, xp: Namespace, settings: Settings, counters: Mapping[str, Array]
    ) -> tuple[Coefficients, dict[str, Array]]:
        """The coefficients of the next step, and the counters after it."""
        t = counters["step"] + 1.0
        k = xp.maximum(1.0, t - 1.0)
        alpha = settings.lr * xp.power(t if self.rate_from_one else k, -settings.lr_power)
        alpha = alpha / (1.0 + (t - 1.0) * settings.lr_decay)

        gap1, gap2 = 1.0 - settings.beta1, 1.0 - settings.beta2
        if self.beta1 == "rising":
            gap1 = xp.power(k, -settings.beta1_power)
        if self.beta2 == "rising":
            gap2 = _gap_of_power(xp, xp.power(k, -settings.beta2_power), 1.0 / t)
        elif self.beta2 == "generic":
            gap2 = gap2 * xp.power(t, -settings.beta2_power)

        c: Array = 1.0
        q: Array = 1.0
        if self.correction == "power":
            c, q = _gap_of_power(xp, gap1, t), _gap_of_power(xp, gap2, t)
        elif self.correction == "product":
            c, q = counters["bias_correction1"], counters["bias_correction2"]
            c, q = c + gap1 * (1.0 - c), q + gap2 * (1.0 - q)

        coefficients = Coefficients(
            alpha=alpha,
            gap1=gap1,
            gap2=gap2,
            c=c,
            q=q,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            inflow=xp.where(t == 1.0, 1.0, 1.0 - settings.dampening),
            gradient_scale=settings.gradient_scale,
            tick=t - xp.floor(t / FLOAT32_WHOLE_NUMBERS) * FLOAT32_WHOLE_NUMBERS,
        )
        return coefficients, dict(zip(self.counters, (t, c, q), strict=False))


def _gap_of_power(xp: Namespace, gap: Array, exponent: Array) -> Array:
    """1 - (1 - gap)^exponent, without cancellation."""
    return -xp.expm1(exponent * xp.log1p(-gap))
