"""Drop-ins for torch's SGD, RMSprop and Adagrad."""

from typing import Unpack

from torch.optim.optimizer import ParamsT

from nearone import rules
from nearone.optim import state as states
from nearone.optim.base import Keywords, Number, Optimizer, Preset
from nearone.optim.checks import in_use
from nearone.optim.groups import Group
from nearone.schedules import Settings


class SGD(Optimizer):
    """A drop-in for `torch.optim.SGD`::

        b = momentum · b + (1 - dampening) g        (b = g at the first step)
        θ = θ - α b                                 (Nesterov: θ - α (g + momentum · b))

    The rate multiplies the buffer, as in torch and optax. Keras puts it inside the buffer, which
    differs once the rate changes. It also takes `lr_power`, `state_dtype` and `max_grad_norm`,
    as `Adam` describes them.
    """

    _takes_sparse = True

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: Number = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": foreach,
            "differentiable": differentiable,
            "fused": fused,
        }
        if nesterov and (not in_use(momentum) or dampening):
            raise ValueError("Nesterov momentum requires a momentum above 0 and zero dampening.")
        super().__init__(params, defaults, keywords)

    def _preset(self, group: Group) -> Preset:
        momentum, dampening = group["momentum"], group["dampening"]
        rule = rules.HeavyBall(bool(group["nesterov"]), in_use(dampening))
        return Preset(
            rule if in_use(momentum) else rules.Descent(),
            Settings(beta1=momentum, dampening=dampening),
            stores_step=False,
        )


class RMSprop(Optimizer):
    """A drop-in for `torch.optim.RMSprop`::

        v = alpha · v + (1 - alpha) g²
        h = √v + eps                (centered: √(v - ḡ²) + eps, with ḡ the like average of g)
        b = momentum · b + g / h
        θ = θ - α b

    As in torch, eps is outside the root; optax and TensorFlow put it inside by default. A centred
    variance that rounds below 0 counts as 0, where torch gives NaN. It also takes `lr_power`,
    `state_dtype` and `max_grad_norm`, as `Adam` describes them.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "alpha": alpha,
            "eps": eps,
            "centered": centered,
            "weight_decay": weight_decay,
            "capturable": capturable,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults, keywords)

    def _preset(self, group: Group) -> Preset:
        return Preset(
            rules.RMSprop(bool(group["centered"]), in_use(group["momentum"])),
            Settings(beta1=group["momentum"], beta2=group["alpha"], eps=group["eps"]),
        )


class Adagrad(Optimizer):
    """A drop-in for `torch.optim.Adagrad`. At the step t = 1, 2, ...::

        v = v + g²
        θ = θ - α / (1 + (t - 1) lr_decay) · g / (√v + eps)

    As in torch, v starts at 0 and eps is outside the root; optax starts at 0.1 and puts it inside.
    It also takes `lr_power`, `state_dtype` and `max_grad_norm`, as `Adam` describes them.
    """

    _takes_sparse = True

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "lr_decay": lr_decay,
            "eps": eps,
            "weight_decay": weight_decay,
            "initial_accumulator_value": initial_accumulator_value,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "fused": fused,
        }
        super().__init__(params, defaults, keywords)
        for group in self.param_groups:  # as in torch, the state exists from the start
            method, settings, _ = self._read(group)
            for parameter in group["params"]:
                state = self.state[parameter] | {"step": 0.0}
                states.complete(state, parameter, method, settings)
                self.state[parameter] = state

    def _preset(self, group: Group) -> Preset:
        # torch too takes the start from the constructor, whatever a group says.
        rule = rules.Adagrad(float(self.defaults["initial_accumulator_value"]))
        return Preset(rule, Settings(eps=group["eps"], lr_decay=group["lr_decay"]))

    def share_memory(self) -> None:
        """Move the sums to shared memory, for training from several processes."""
        for state in self.state.values():
            state["sum"].share_memory_()
