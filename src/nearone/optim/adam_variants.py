"""Drop-ins for torch's NAdam, RAdam and Adamax.

Each also takes `lr_power`, `state_dtype`, `max_grad_norm`, `ema_decay` and `ema_power`, as `Adam`
describes them.
"""

from typing import Unpack

import torch
from torch.optim.optimizer import ParamsT

from nearone.engine.groups import Group
from nearone.optim.base import Number, Optimizer
from nearone.optim.keywords import Keywords
from nearone.rules import Rule
from nearone.rules import adam_variants as rules


class NAdam(Optimizer, torch.optim.NAdam):
    """A drop-in for `torch.optim.NAdam`: Adam with Nesterov's momentum (Dozat, 2016).

    With μ_t = β1 (1 - 0.96^(t · momentum_decay) / 2), and Π_t the product of those so far::

        θ = θ - α ((1 - μ_t) g / (1 - Π_t) + μ_(t+1) m / (1 - Π_(t+1))) / (√v̂ + eps)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 2e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "momentum_decay": momentum_decay,
            "decoupled_weight_decay": decoupled_weight_decay,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults, keywords)

    def _rule(self, group: Group) -> Rule:
        return rules.NAdam()


class RAdam(Optimizer, torch.optim.RAdam):
    """A drop-in for `torch.optim.RAdam`: Adam with a warm-up of its own (Liu et al., 2020).

    With ρ = 2 / (1 - β2) - 1, and ρ_t = ρ - 2 t β2^t / (1 - β2^t)::

        θ = θ - α m̂                                     while ρ_t ≤ 5
        θ = θ - α m̂ r √(1 - β2^t) / (√v + eps)         r² = (ρ_t-4)(ρ_t-2)ρ / ((ρ-4)(ρ-2)ρ_t)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "decoupled_weight_decay": decoupled_weight_decay,
            "differentiable": differentiable,
        }
        super().__init__(params, defaults, keywords)

    def _rule(self, group: Group) -> Rule:
        return rules.RAdam()


class Adamax(Optimizer, torch.optim.Adamax):
    """A drop-in for `torch.optim.Adamax`: Adam scaled by the largest recent gradient.

    With m̂ as in `Adam`::

        u = max(β2 u, |g| + eps)
        θ = θ - α m̂ / u
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 2e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "foreach": foreach,
            "maximize": maximize,
            "differentiable": differentiable,
            "capturable": capturable,
        }
        super().__init__(params, defaults, keywords)

    def _rule(self, group: Group) -> Rule:
        return rules.Adamax()
