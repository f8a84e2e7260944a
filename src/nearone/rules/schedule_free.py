"""Schedule-Free AdamW (Defazio et al., 2024)."""

from collections.abc import Mapping
from dataclasses import dataclass

from nearone.rules import xp
from nearone.rules.base import (
    Buffer,
    Counter,
    Rule,
    State,
    Step,
    Update,
    bias_correction,
    mean_square,
)
from nearone.rules.xp import Array


@dataclass(frozen=True)
class ScheduleFreeAdamW(Rule):
    """The weights are y = (1 - β1) z + β1 x, so the average x needs no memory of its own."""

    scalars = ("beta1", "beta2", "eps", "warmup_steps", "r", "weight_lr_power")
    applies_decay = True

    decays: bool

    def state(self) -> Mapping[str, Buffer | Counter]:
        counters = {"lr_max": Counter(), "weight_sum": Counter()}
        return {"z": Buffer("weights"), "exp_avg_sq": Buffer(), **counters}

    def rate(self, step: Step) -> Array:
        return super().rate(step) * step.t / xp.maximum(step.t, step.warmup_steps)

    def update(self, g: Array, state: State, step: Step) -> Update:
        y, z, gap2 = step.weights, state["z"], 1.0 - step.beta2
        v = state["exp_avg_sq"] = mean_square(state["exp_avg_sq"], g, gap2)
        h = xp.sqrt(v) * (1.0 / xp.sqrt(bias_correction(gap2, step.t))) + step.eps
        direction = step.divide(g, h)
        if self.decays:
            direction = direction + step.weight_decay * y
        state["z"] = z - step.lr * direction

        share = self._share(state, step)
        lead = xp.where(y == z, 0.0, y - z)  # an infinite weight, as in a mask, stays infinite
        change = share * lead + step.lr * (1.0 - step.beta1 * (1.0 - share)) * direction
        return Update(change, v=v, h=h, gap2=gap2)

    def _share(self, state: State, step: Step) -> Array:
        """That of the new z in the average."""
        lr_max = state["lr_max"] = xp.maximum(state["lr_max"], step.lr)
        by_rate = xp.where(step.weight_lr_power == 0.0, 1.0, xp.power(lr_max, step.weight_lr_power))
        weight = xp.power(step.t, step.r) * by_rate
        total = state["weight_sum"] = state["weight_sum"] + weight
        return xp.where(total > 0.0, weight / total, 0.0)
