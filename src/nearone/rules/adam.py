"""Adam with the paper's schedules, and the relatives that the paper names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

from nearone.rules import xp
from nearone.rules.base import (
    MOMENTUM_METHOD,
    Assumption,
    Buffer,
    Counter,
    Moments,
    Rule,
    State,
    Step,
    Update,
    bias_correction,
    mean_square,
)
from nearone.rules.xp import Array

Correction = Literal["power", "product", "none"]
Maximum = Literal["none", "raw", "corrected"]

MOMENTS = {"exp_avg": Buffer(is_momentum=True), "exp_avg_sq": Buffer()}
_MAXIMUM_KEYS = {"raw": "max_exp_avg_sq", "corrected": "max_corrected_exp_avg_sq"}
_PRODUCTS = ("bias_correction1", "bias_correction2")


def _gap1(step: Step, *, rising: bool) -> Array:
    """1 - β1, where a rising β1 is 1 - k^-b1."""
    return xp.power(step.k, -step.beta1_power) if rising else 1.0 - step.beta1


@dataclass(frozen=True)
class Adam(Rule):
    """Algorithm 1 of the paper."""

    scalars = ("beta1", "beta2", "eps", "beta1_power", "beta2_power")

    maximum: Maximum = "none"
    """The "raw" one is torch's AMSGrad, taken before bias correction. The "corrected" one is taken
    after it, which is the paper's Condition (1.9): that v̂ never falls."""
    correction: Correction = "power"
    rising_beta1: bool = False
    rising_beta2: bool = False
    """Whether β2 is (1 - k^-b2)^(1/t)."""

    def state(self) -> Mapping[str, Buffer | Counter]:
        state: dict[str, Buffer | Counter] = dict(MOMENTS)
        if self.maximum != "none":
            state[_MAXIMUM_KEYS[self.maximum]] = Buffer(optional=True)
        if self.correction == "product":
            state |= dict.fromkeys(_PRODUCTS, Counter(optional=True))
        return state

    def moments(self) -> Moments:
        return Moments(fills_slowly=not self.rising_beta2)

    def update(self, g: Array, state: State, step: Step) -> Update:
        gap1, gap2 = _gap1(step, rising=self.rising_beta1), 1.0 - step.beta2
        if self.rising_beta2:
            gap2 = bias_correction(xp.power(step.k, -step.beta2_power), 1.0 / step.t)
        # The bias corrections of m and of v.
        c = self._correction(gap1, state, _PRODUCTS[0], step.t)
        q = self._correction(gap2, state, _PRODUCTS[1], step.t)

        m = state["exp_avg"] = xp.lerp(state["exp_avg"], g, gap1)
        v = state["exp_avg_sq"] = self.second_moment(state["exp_avg_sq"], g, m, gap2, step)
        square, q = (v * (1.0 / q), 1.0) if self.maximum == "corrected" else (v, q)
        if self.maximum != "none":
            key = _MAXIMUM_KEYS[self.maximum]
            square = state[key] = xp.maximum(state[key], square)
        # h is this over √q. Moving that scalar to the rate saves a pass over the tensor.
        root_q = xp.sqrt(q)
        denominator = self.denominator(xp.sqrt(square), root_q, step)
        change = step.lr * root_q / c * step.divide(m, denominator)
        return Update(change, m, v, denominator * (1.0 / root_q), c, gap1, gap2)

    def _correction(self, gap: Array, state: State, key: str, t: Array) -> Array:
        if self.correction != "product":
            return bias_correction(gap, t) if self.correction == "power" else 1.0
        # One minus the product of the betas so far. If none was kept, they count as constant.
        kept = state[key]
        state[key] = xp.where(kept == 0.0, bias_correction(gap, t), kept + gap * (1.0 - kept))
        return state[key]

    def second_moment(self, v: Array, g: Array, m: Array, gap: Array, step: Step) -> Array:
        return mean_square(v, g, gap)

    def denominator(self, root: Array, root_q: Array, step: Step) -> Array:
        return root + step.eps * root_q

    def assumptions(self) -> Assumption:
        is_papers = self.correction == "power"
        return MOMENTUM_METHOD | Assumption.IS_ALGORITHM_1 if is_papers else MOMENTUM_METHOD


@dataclass(frozen=True)
class Yogi(Adam):
    start: float = 0.0

    def state(self) -> Mapping[str, Buffer | Counter]:
        return {**super().state(), "exp_avg_sq": Buffer(self.start)}

    def moments(self) -> Moments:
        return super().moments()._replace(averages_squares=False)

    def second_moment(self, v: Array, g: Array, m: Array, gap: Array, step: Step) -> Array:
        square = g * g
        change = gap * square
        return v + xp.where(v > square, -change, xp.where(v == square, 0.0, change))

    def assumptions(self) -> Assumption:
        return MOMENTUM_METHOD


@dataclass(frozen=True)
class AdaBelief(Adam):
    tiny_eps = 1e-30  # v itself is at least eps

    def moments(self) -> Moments:
        return super().moments()._replace(averages_squares=False)

    def second_moment(self, v: Array, g: Array, m: Array, gap: Array, step: Step) -> Array:
        return mean_square(v, g - m, gap) + step.eps

    def assumptions(self) -> Assumption:
        return MOMENTUM_METHOD


@dataclass(frozen=True)
class Padam(Adam):
    partial: float = 0.25

    def denominator(self, root: Array, root_q: Array, step: Step) -> Array:
        return _fractional_power(root + step.eps, 2 * self.partial)

    def assumptions(self) -> Assumption:
        return MOMENTUM_METHOD


def _fractional_power(x: Array, exponent: float) -> Array:
    """x^exponent for an exponent in (0, 1]: by square roots, which are faster, if a few do."""
    if exponent * 16 % 1:
        return xp.power(x, exponent)
    if exponent == 1:
        return x
    root = xp.sqrt(x)
    if exponent <= 0.5:
        return _fractional_power(root, 2 * exponent)
    return root * _fractional_power(root, 2 * exponent - 1)


@dataclass(frozen=True)
class AdaFom(Rule):
    """Adam with no bias correction, and with the plain mean of g² for v."""

    scalars: ClassVar[tuple[str, ...]] = ("beta1", "eps", "beta1_power")

    rising_beta1: bool = False

    def state(self) -> Mapping[str, Buffer | Counter]:
        return MOMENTS

    def moments(self) -> Moments:
        return Moments()

    def gap2(self, step: Step) -> Array:
        return 1.0 / step.t

    def update(self, g: Array, state: State, step: Step) -> Update:
        gap1, gap2 = _gap1(step, rising=self.rising_beta1), self.gap2(step)
        m = state["exp_avg"] = xp.lerp(state["exp_avg"], g, gap1)
        v = state["exp_avg_sq"] = mean_square(state["exp_avg_sq"], g, gap2)
        h = xp.sqrt(v) + step.eps
        return Update(step.lr * step.divide(m, h), m, v, h, gap1=gap1, gap2=gap2)

    def assumptions(self) -> Assumption:
        return MOMENTUM_METHOD


@dataclass(frozen=True)
class GenericAdam(AdaFom):
    scalars = (*AdaFom.scalars, "theta", "r", "s")

    def gap2(self, step: Step) -> Array:
        return step.theta * xp.power(step.t, -step.r)

    def rate(self, step: Step) -> Array:
        return step.lr * xp.power(step.t, -step.s)

    def assumptions(self) -> Assumption:
        return MOMENTUM_METHOD
