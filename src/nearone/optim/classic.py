"""Drop-ins for torch's SGD, RMSprop and Adagrad."""

from typing import Unpack

import torch
from torch.optim.optimizer import ParamsT

from nearone.engine.groups import Group
from nearone.engine.state import complete_state
from nearone.optim.base import Number, Optimizer
from nearone.optim.checks import in_use
from nearone.optim.keywords import Keywords
from nearone.rules import Rule
from nearone.rules import classic as rules


class SGD(Optimizer, torch.optim.SGD):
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

    def _rule(self, group: Group) -> Rule:
        if not in_use(group["momentum"]):
            return rules.SGD()
        return rules.MomentumSGD(bool(group["nesterov"]), in_use(group["dampening"]))


class RMSprop(Optimizer, torch.optim.RMSprop):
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

    def _rule(self, group: Group) -> Rule:
        return rules.RMSprop(bool(group["centered"]), in_use(group["momentum"]))


class Adagrad(Optimizer, torch.optim.Adagrad):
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
            options = self._configure(group).options
            for parameter in group["params"]:
                complete_state(self.state[parameter], parameter, options, "cpu")

    def _rule(self, group: Group) -> Rule:
        # torch too takes the start from the constructor, whatever a group says.
        return rules.Adagrad(float(self.defaults["initial_accumulator_value"]))
