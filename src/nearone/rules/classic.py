"""SGD, RMSprop and Adagrad."""

from collections.abc import Mapping
from dataclasses import dataclass

from nearone.rules import xp
from nearone.rules.base import (
    MOMENTUM_METHOD,
    Assumption,
    Buffer,
    Rule,
    State,
    Step,
    Update,
    mean_square,
)
from nearone.rules.xp import Array

_MOMENTUM = Buffer(optional=True, is_momentum=True)


@dataclass(frozen=True)
class SGD(Rule):
    stores_step = False
    ignores_zeros = True

    def state(self) -> Mapping[str, Buffer]:
        return {}

    def update(self, g: Array, state: State, step: Step) -> Update:
        return Update(step.lr * g)

    def assumptions(self) -> Assumption:
        return MOMENTUM_METHOD


@dataclass(frozen=True)
class MomentumSGD(Rule):
    """Its buffer is a sum, so the average m is (1 - momentum) times it."""

    scalars = ("momentum", "dampening")
    stores_step = False

    nesterov: bool
    dampened: bool

    def state(self) -> Mapping[str, Buffer]:
        return {"momentum_buffer": _MOMENTUM}

    def update(self, g: Array, state: State, step: Step) -> Update:
        gap = 1.0 - step.momentum
        inflow = xp.where(step.t == 1.0, 1.0, 1.0 - step.dampening) * g if self.dampened else g
        b = state["momentum_buffer"] = xp.fade(state["momentum_buffer"], gap, inflow)
        direction = g + step.momentum * b if self.nesterov else b
        return Update(step.lr * direction, m=gap * b, h=gap, gap1=gap)

    def assumptions(self) -> Assumption:
        if self.nesterov:
            return Assumption.AVERAGES_GRADIENTS
        return Assumption.STEPS_ALONG_MOMENTUM if self.dampened else MOMENTUM_METHOD


@dataclass(frozen=True)
class RMSprop(Rule):
    scalars = ("alpha", "eps", "momentum")

    centered: bool
    has_momentum: bool

    def state(self) -> Mapping[str, Buffer]:
        options = ["momentum_buffer"] * self.has_momentum + ["grad_avg"] * self.centered
        return {"square_avg": Buffer(), **dict.fromkeys(options, _MOMENTUM)}

    def update(self, g: Array, state: State, step: Step) -> Update:
        gap1, gap2 = 1.0 - step.momentum, 1.0 - step.alpha
        v = state["square_avg"] = mean_square(state["square_avg"], g, gap2)
        if self.centered:
            mean = state["grad_avg"] = xp.lerp(state["grad_avg"], g, gap2)
            v = xp.maximum(v - xp.capped(mean * mean), 0.0)
        h = xp.sqrt(v) + step.eps
        direction = step.divide(g, h)
        if self.has_momentum:
            direction = xp.fade(state["momentum_buffer"], gap1, direction)
            state["momentum_buffer"] = direction
        return Update(step.lr * direction, v=v, h=h, gap1=gap1, gap2=gap2)

    def assumptions(self) -> Assumption:
        # Its momentum averages steps, and not gradients.
        return Assumption.NONE if self.has_momentum else MOMENTUM_METHOD


@dataclass(frozen=True)
class Adagrad(Rule):
    scalars = ("eps", "lr_decay")
    ignores_zeros = True

    start: float

    def state(self) -> Mapping[str, Buffer]:
        return {"sum": Buffer(self.start)}

    def rate(self, step: Step) -> Array:
        return super().rate(step) / (1.0 + (step.t - 1.0) * step.lr_decay)

    def update(self, g: Array, state: State, step: Step) -> Update:
        v = state["sum"] = state["sum"] + g * g
        h = xp.sqrt(v) + step.eps
        return Update(step.lr * step.divide(g, h), v=v, h=h)

    def assumptions(self) -> Assumption:
        return MOMENTUM_METHOD
