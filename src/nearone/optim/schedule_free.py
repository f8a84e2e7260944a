"""Schedule-Free AdamW, and its two modes."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from nearone.engine.groups import Group
from nearone.engine.signals import DeferredSignals
from nearone.optim import averages
from nearone.optim.base import Number, Optimizer
from nearone.optim.checks import in_use
from nearone.optim.keywords import Keywords
from nearone.rules import Rule
from nearone.rules import schedule_free as rules


class _Slice(NamedTuple):
    key: tuple[int, int]
    z: Tensor
    weights: Tensor
    beta1: float


class ScheduleFreeAdamW(Optimizer):
    """AdamW with an average in place of a falling rate (Defazio et al., 2024).

    The gradient g is taken at y, and x is the model to evaluate. With v̂ as in `Adam`::

        z = z - α (g / (√v̂ + eps) + weight_decay · y)
        x = (1 - c) x + c z
        y = (1 - β1) z + β1 x

    The parameters hold y in train mode, in which it starts, and x after `eval()` or inside
    `averaged()`. The arguments are those of the authors' `schedulefree.AdamWScheduleFree`, whose
    checkpoints it loads. It also takes `lr_power`, `state_dtype` and `max_grad_norm`, as `Adam`
    describes them.

    Args:
        warmup_steps: α rises linearly to `lr` over this many steps.
        r, weight_lr_power: x weighs the step t by t^r · (the largest α so far)^weight_lr_power.
        foreach: is accepted and changes nothing.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.0025,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "warmup_steps": warmup_steps,
            "r": r,
            "weight_lr_power": weight_lr_power,
            "foreach": foreach,
            "maximize": maximize,
        }
        self._kept: dict[tuple[int, int], averages.Kept] = {}
        super().__init__(params, defaults, keywords)

    def _rule(self, group: Group) -> Rule:
        if not in_use(group["beta1"]):
            raise ValueError(
                "ScheduleFreeAdamW needs betas[0] above 0, since it recovers the average from the "
                "weights. For an average of plain steps, use Adam with ema_power=0."
            )
        return rules.ScheduleFreeAdamW(decays=in_use(group["weight_decay"]))

    def add_param_group(self, param_group: Group) -> None:
        with self.engine.lock:
            super().add_param_group(param_group)
            param_group["train_mode"] = self._is_training

    @property
    def _is_training(self) -> bool:
        return bool(self.param_groups[0].get("train_mode", True))

    def train(self) -> None:
        """Put y, at which the gradients are taken, back into the parameters."""
        with self.engine.lock:
            self._refuse_inside_averaged("train()")
            self._set_mode(training=True)

    def eval(self) -> None:
        """Put the average x into the parameters, to evaluate or to save them."""
        with self.engine.lock:
            if not self._is_averaged:
                self._set_mode(training=False)

    def _set_mode(self, *, training: bool) -> None:
        if training == self._is_training:
            return
        with DeferredSignals(), ExitStack() as on_failure:
            # Parameters that share memory are moved back in the opposite order.
            for part in list(self._slices())[:: -1 if training else 1]:
                self._move(part, to_y=training)
                on_failure.callback(self._move, part, to_y=not training)
            on_failure.pop_all()
            for group in self.param_groups:
                group["train_mode"] = training

    def _slices(self) -> Iterator[_Slice]:
        for group in self.param_groups:
            beta1 = float(self._configure(group).scalars["beta1"])
            for parameter in dict.fromkeys(group["params"]):
                if (z := self.state.get(parameter, {}).get("z")) is not None:
                    for index, (part, weights) in enumerate(averages.slices_of(z, parameter)):
                        yield _Slice((id(parameter), index), part, weights, beta1)

    def _move(self, part: _Slice, *, to_y: bool) -> None:
        if to_y:
            averages.interpolate(part.z, part.weights, part.beta1, self._kept.get(part.key))
            self._kept.pop(part.key, None)
        else:
            self._kept[part.key] = averages.extrapolate(part.z, part.weights, part.beta1)

    def _check_can_step(self) -> None:
        super()._check_can_step()
        if not self._is_training:
            raise RuntimeError(
                "The optimizer is in eval mode, where the parameters hold the average. Call "
                "optimizer.train() before the forward pass."
            )

    @property
    def has_average(self) -> bool:
        return True

    def _swap_in_average(self, undo: ExitStack) -> None:
        if self._keeps_ema():
            super()._swap_in_average(undo)
        elif self._is_training:
            self._set_mode(training=False)
            undo.callback(self._set_mode, training=True)

    def _copy_in_average(self) -> None:
        self._set_mode(training=False)
        if self._keeps_ema():
            super()._copy_in_average()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._kept = {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint, and take the mode in which it was saved. Load its weights too."""
        with self.engine.lock, self.register_load_state_dict_pre_hook(_with_own_counters):
            super().load_state_dict(state_dict)


def _with_own_counters(_: object, checkpoint: dict[str, Any]) -> dict[str, Any]:
    """The authors' package keeps its counters in the groups, and we keep them by parameter."""
    groups = checkpoint.get("param_groups", ())
    if not (groups and isinstance(checkpoint.get("state"), Mapping) and "k" in groups[0]):
        return checkpoint
    state, groups = dict(checkpoint["state"]), [dict(group) for group in groups]
    for group in groups:
        group.pop("scheduled_lr", None)
        counters = {"step": group.pop("k"), "weight_sum": group.pop("weight_sum")}
        counters["lr_max"] = max(group.pop("lr_max"), 0.0)
        state |= {key: state[key] | counters for key in group["params"] if state.get(key)}
    return {**checkpoint, "state": state, "param_groups": groups}
