"""The update rules, each written once for every back end.

Every rule has the form θ ← θ - α (m / (c h) + λ θ), and says only how it gets m and h.
A rule's fields are the choices that are fixed when a kernel is compiled.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from nearone.arrays import Array, Namespace
from nearone.schedules import Coefficients

State = dict[str, Array]
Decay = Literal["none", "coupled", "decoupled"]
Maximum = Literal["none", "raw", "corrected"]

_MAXIMUM_KEYS = {"raw": "max_exp_avg_sq", "corrected": "max_corrected_exp_avg_sq"}
OPTIONAL_STATE = frozenset({*_MAXIMUM_KEYS.values(), "momentum_buffer", "grad_avg"})
"""The vectors of options that can be switched on in mid-run. The others exist from step 1."""


class Moments(NamedTuple):
    """What a rule makes of one gradient."""

    m: Array
    v: Array
    h: Array
    direction: Array = None
    """What takes the place of m / h, in a rule that has another form of it."""


class Update(NamedTuple):
    """One step of some weights, as the monitor's statistics see it."""

    before: Array
    after: Array
    gradient: Array
    """As the rule takes it: after clipping, `maximize` and coupled decay."""
    moments: Moments


@dataclass(frozen=True)
class Rule(ABC):
    """The part of a step that differs between optimizers."""

    has_beta2: ClassVar[bool] = True

    @abstractmethod
    def initial_state(self) -> Mapping[str, float]:
        """The state keys of the rule's vectors, each with the value it starts from."""

    @abstractmethod
    def moments(self, xp: Namespace, g: Array, state: State, k: Coefficients) -> Moments:
        """Take in the gradient `g`, replacing the entries of `state`."""

    def outside_bounds(self) -> str | None:
        """Why the bounds, which assume a step along m / h, do not cover this rule."""
        return None

    def averages_gradients(self) -> bool:
        """Whether m is β1 m + (1 - β1) g, from 0. The lean bound on the gradient needs that."""
        return True

    def ignores_zeros(self) -> bool:
        """Whether a zero gradient changes nothing, so that a sparse step can skip the rest."""
        return False


def update(
    xp: Namespace, rule: Rule, decay: Decay, theta: Array, g: Array, state: State, k: Coefficients
) -> Update:
    """One step of `rule` from the weights `theta`, replacing the entries of `state`."""
    if decay == "coupled":
        g = g + k.weight_decay * theta
    moments = rule.moments(xp, g, state, k)
    direction = _ratio(xp, moments.m, moments.h) if moments.direction is None else moments.direction
    move = k.alpha / k.c * direction
    if decay == "decoupled":
        # Scaling by 1 - αλ would lose a small αλ to rounding.
        move = move + k.alpha * k.weight_decay * theta
    return Update(theta, theta - move, g, moments)


def _ratio(xp: Namespace, numerator: Array, h: Array) -> Array:
    """With eps=0, h is 0 where the gradient has always been 0. No step is taken there."""
    return xp.where(h == 0.0, 0.0, numerator / h)


def _fade(xp: Namespace, old: Array, gap: Array, addition: Array, *, capped: bool = False) -> Array:
    """(1 - gap) old + addition.

    A small gap is subtracted, since 1 - gap would round. A large one is not, since old - old would
    swamp the addition. `capped` keeps an average that has overflowed at inf, and not at NaN.
    """
    small = gap < 0.5
    kept, dropped = xp.where(small, 1.0, 1.0 - gap), xp.where(small, gap, 0.0)
    return kept * old + (addition - dropped * (xp.capped(old) if capped else old))


def _mean(xp: Namespace, old: Array, gap: Array, x: Array) -> Array:
    return _fade(xp, old, gap, gap * x)


def _mean_square(xp: Namespace, old: Array, gap: Array, x: Array) -> Array:
    return _fade(xp, old, gap, gap * x * x, capped=True)


@dataclass(frozen=True)
class Adam(Rule):
    """Algorithm 1 of the paper.

    The "raw" maximum is torch's AMSGrad, taken before bias correction. The "corrected" one is taken
    after it, which is Condition (1.9).
    """

    maximum: Maximum = "none"
    start: float = 0.0
    """Of v."""

    def initial_state(self) -> Mapping[str, float]:
        state = {"exp_avg": 0.0, "exp_avg_sq": self.start}
        return state if self.maximum == "none" else {**state, _MAXIMUM_KEYS[self.maximum]: 0.0}

    def moments(self, xp: Namespace, g: Array, state: State, k: Coefficients) -> Moments:
        m = state["exp_avg"] = _mean(xp, state["exp_avg"], k.gap1, g)
        v = state["exp_avg_sq"] = self.second_moment(xp, state["exp_avg_sq"], g, m, k)
        square, q = (v * (1.0 / k.q), 1.0) if self.maximum == "corrected" else (v, k.q)
        if self.maximum != "none":
            key = _MAXIMUM_KEYS[self.maximum]
            square = state[key] = xp.maximum(state[key], square)
        return Moments(m, v, self.denominator(xp, xp.sqrt(square), 1.0 / xp.sqrt(q), k))

    def second_moment(self, xp: Namespace, v: Array, g: Array, m: Array, k: Coefficients) -> Array:
        return _mean_square(xp, v, k.gap2, g)

    def denominator(self, xp: Namespace, root: Array, correction: Array, k: Coefficients) -> Array:
        return root * correction + k.eps


@dataclass(frozen=True)
class Yogi(Adam):
    def second_moment(self, xp: Namespace, v: Array, g: Array, m: Array, k: Coefficients) -> Array:
        square = g * g
        change = k.gap2 * square
        return v + xp.where(v > square, -change, xp.where(v == square, 0.0, change))


@dataclass(frozen=True)
class AdaBelief(Adam):
    def second_moment(self, xp: Namespace, v: Array, g: Array, m: Array, k: Coefficients) -> Array:
        return _mean_square(xp, v, k.gap2, g - m) + k.eps


@dataclass(frozen=True)
class Padam(Adam):
    partial: float = 0.25

    def denominator(self, xp: Namespace, root: Array, correction: Array, k: Coefficients) -> Array:
        return _fractional_power(xp, root + k.eps, 2 * self.partial) * correction


def _fractional_power(xp: Namespace, x: Array, exponent: float) -> Array:
    """x^exponent for an exponent in (0, 1]: by square roots, which are faster, if a few do."""
    if exponent * 16 % 1:
        return xp.power(x, exponent)
    if exponent == 1:
        return x
    root = xp.sqrt(x)
    if exponent <= 0.5:
        return _fractional_power(xp, root, 2 * exponent)
    return root * _fractional_power(xp, root, 2 * exponent - 1)


@dataclass(frozen=True)
class Descent(Rule):
    """Plain SGD."""

    has_beta2 = False

    def initial_state(self) -> Mapping[str, float]:
        return {}

    def moments(self, xp: Namespace, g: Array, state: State, k: Coefficients) -> Moments:
        return Moments(g, None, 1.0, direction=g)

    def ignores_zeros(self) -> bool:
        return True


@dataclass(frozen=True)
class HeavyBall(Rule):
    """SGD with momentum β1. Its buffer is a sum, so the average m is (1 - β1) times it."""

    has_beta2 = False
    nesterov: bool
    dampened: bool

    def initial_state(self) -> Mapping[str, float]:
        return {"momentum_buffer": 0.0}

    def moments(self, xp: Namespace, g: Array, state: State, k: Coefficients) -> Moments:
        b = state["momentum_buffer"] = _fade(xp, state["momentum_buffer"], k.gap1, k.inflow * g)
        direction = g + (1.0 - k.gap1) * b if self.nesterov else b
        return Moments(k.gap1 * b, None, k.gap1, direction)

    def outside_bounds(self) -> str | None:
        return "Nesterov's step is not along the momentum." if self.nesterov else None

    def averages_gradients(self) -> bool:
        return not self.dampened


@dataclass(frozen=True)
class RMSprop(Rule):
    centered: bool
    buffered: bool

    def initial_state(self) -> Mapping[str, float]:
        keys = ("square_avg", *["momentum_buffer"] * self.buffered, *["grad_avg"] * self.centered)
        return dict.fromkeys(keys, 0.0)

    def moments(self, xp: Namespace, g: Array, state: State, k: Coefficients) -> Moments:
        v = state["square_avg"] = _mean_square(xp, state["square_avg"], k.gap2, g)
        if self.centered:
            mean = state["grad_avg"] = _mean(xp, state["grad_avg"], k.gap2, g)
            v = xp.maximum(0.0, v - xp.capped(mean * mean))
        h = xp.sqrt(v) + k.eps
        if not self.buffered:
            return Moments(g, v, h)
        b = state["momentum_buffer"] = _fade(xp, state["momentum_buffer"], k.gap1, _ratio(xp, g, h))
        return Moments(g, v, h, direction=b)

    def outside_bounds(self) -> str | None:
        return "RMSprop's momentum averages steps, and not gradients." if self.buffered else None


@dataclass(frozen=True)
class Adagrad(Rule):
    has_beta2 = False
    start: float

    def initial_state(self) -> Mapping[str, float]:
        return {"sum": self.start}

    def moments(self, xp: Namespace, g: Array, state: State, k: Coefficients) -> Moments:
        v = state["sum"] = state["sum"] + g * g
        return Moments(g, v, xp.sqrt(v) + k.eps)

    def ignores_zeros(self) -> bool:
        return True
