"""NAdam, RAdam and Adamax, as torch defines them."""

from collections.abc import Mapping
from dataclasses import dataclass

from nearone.rules import xp
from nearone.rules.adam import MOMENTS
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


@dataclass(frozen=True)
class NAdam(Rule):
    """Its step mixes the gradient with the momentum, so no bound covers it."""

    scalars = ("beta1", "beta2", "eps", "momentum_decay")

    def state(self) -> Mapping[str, Buffer | Counter]:
        return {"mu_product": Counter(1.0), **MOMENTS}

    def moments(self) -> Moments:
        return Moments()

    def update(self, g: Array, state: State, step: Step) -> Update:
        gap1, gap2 = 1.0 - step.beta1, 1.0 - step.beta2
        mu, next_mu = (
            step.beta1 * (1.0 - 0.5 * xp.power(0.96, t * step.momentum_decay))
            for t in (step.t, step.t + 1.0)
        )
        product = state["mu_product"] = state["mu_product"] * mu
        m = state["exp_avg"] = xp.lerp(state["exp_avg"], g, gap1)
        v = state["exp_avg_sq"] = mean_square(state["exp_avg_sq"], g, gap2)
        h = xp.sqrt(v) * (1.0 / xp.sqrt(bias_correction(gap2, step.t))) + step.eps
        ahead = (1.0 - mu) / (1.0 - product) * g + next_mu / (1.0 - product * next_mu) * m
        return Update(step.lr * step.divide(ahead, h), m, v, h, gap1=gap1, gap2=gap2)


@dataclass(frozen=True)
class RAdam(Rule):
    scalars = ("beta1", "beta2", "eps")

    def state(self) -> Mapping[str, Buffer]:
        return MOMENTS

    def moments(self) -> Moments:
        return Moments()

    def update(self, g: Array, state: State, step: Step) -> Update:
        gap1, gap2 = 1.0 - step.beta1, 1.0 - step.beta2
        c, q = bias_correction(gap1, step.t), bias_correction(gap2, step.t)
        m = state["exp_avg"] = xp.lerp(state["exp_avg"], g, gap1)
        v = state["exp_avg_sq"] = mean_square(state["exp_avg_sq"], g, gap2)
        # ρ is the number of gradients that v in effect averages. Until it passes 5, v is not used.
        limit = 2.0 / gap2 - 1.0
        rho = limit - 2.0 * step.t * (1.0 - q) / q
        ratio = (rho - 4.0) * (rho - 2.0) * limit / ((limit - 4.0) * (limit - 2.0) * rho)
        h = xp.where(rho > 5.0, (xp.sqrt(v) + step.eps) * (1.0 / xp.sqrt(ratio * q)), 1.0)
        return Update(step.lr / c * step.divide(m, h), m, v, h, c, gap1, gap2)

    def assumptions(self) -> Assumption:
        return MOMENTUM_METHOD


@dataclass(frozen=True)
class Adamax(Rule):
    scalars = ("beta1", "beta2", "eps")
    tiny_eps = 1e-30  # h itself is at least eps

    def state(self) -> Mapping[str, Buffer]:
        return {"exp_avg": MOMENTS["exp_avg"], "exp_inf": Buffer()}

    def moments(self) -> Moments:
        return Moments(second="exp_inf", is_root=True, fills_slowly=False, averages_squares=False)

    def update(self, g: Array, state: State, step: Step) -> Update:
        gap1, gap2 = 1.0 - step.beta1, 1.0 - step.beta2
        c = bias_correction(gap1, step.t)
        m = state["exp_avg"] = xp.lerp(state["exp_avg"], g, gap1)
        faded = xp.fade(state["exp_inf"], gap2, 0.0, may_overflow=True)
        h = state["exp_inf"] = xp.maximum(faded, abs(g) + step.eps)
        return Update(step.lr / c * step.divide(m, h), m, h * h, h, c, gap1, gap2)

    def assumptions(self) -> Assumption:
        return MOMENTUM_METHOD
