"""The relatives of Adam that the paper names, and that torch lacks.

All take `decoupled_weight_decay` and `maximize` as `Adam` does, and the keywords that it describes.
"""

from typing import Unpack

from torch.optim.optimizer import ParamsT

from nearone.engine.groups import Group, GroupConfig
from nearone.optim.adam import adam_options
from nearone.optim.base import Number, Optimizer
from nearone.optim.keywords import MomentKeywords, StageKeywords
from nearone.rules import Rule
from nearone.rules import adam as rules


def _common(lr: Number, eps: float, weight_decay: float, decoupled: bool, maximize: bool) -> Group:
    return {
        "lr": lr,
        "eps": eps,
        "weight_decay": weight_decay,
        "decoupled_weight_decay": decoupled,
        "maximize": maximize,
    }


class Yogi(Optimizer):
    """Adam with an additive second moment (Zaheer et al., 2018)::

        v = v - (1 - β2) sign(v - g²) g²

    This is optax's form: bias-corrected, with v starting at `initial_accumulator_value`.
    For the form without a correction, pass `bias_correction="none"`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-2,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-3,
        weight_decay: float = 0,
        *,
        initial_accumulator_value: float = 1e-6,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        **keywords: Unpack[MomentKeywords],
    ) -> None:
        own = {"betas": betas, "initial_accumulator_value": initial_accumulator_value}
        common = _common(lr, eps, weight_decay, decoupled_weight_decay, maximize)
        super().__init__(params, common | own, keywords)

    def _rule(self, group: Group) -> Rule:
        return rules.Yogi(**adam_options(group), start=float(group["initial_accumulator_value"]))


class AdaBelief(Optimizer):
    """Adam scaled by how far the gradient strays from the momentum (Zhuang et al., 2020)::

        v = β2 v + (1 - β2) (g - m)² + eps

    This is optax's form, with its `eps` and `eps_root` equal. The authors' package also rectifies
    the step and decouples the decay by default.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-16,
        weight_decay: float = 0,
        *,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        **keywords: Unpack[MomentKeywords],
    ) -> None:
        common = _common(lr, eps, weight_decay, decoupled_weight_decay, maximize)
        super().__init__(params, common | {"betas": betas}, keywords)

    def _rule(self, group: Group) -> Rule:
        return rules.AdaBelief(**adam_options(group))


class Padam(Optimizer):
    """AMSGrad that adapts only in part (Chen et al., 2020). With u the largest v so far::

        θ = θ - α √(1 - β2^t) / (1 - β1^t) · m / (√u + eps)^(2 partial)

    `partial` = 0.5 is AMSGrad, and towards 0 it becomes SGD with momentum. Multiples of 1/32 are
    the fastest. pytorch_optimizer's PAdam takes no maximum, so it agrees only while v rises.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-1,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        partial: float = 0.25,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        **keywords: Unpack[MomentKeywords],
    ) -> None:
        common = _common(lr, eps, weight_decay, decoupled_weight_decay, maximize)
        super().__init__(params, common | {"betas": betas, "partial": partial}, keywords)

    def _rule(self, group: Group) -> Rule:
        return rules.Padam(**adam_options(group, maximum="raw"), partial=float(group["partial"]))


class _GenericKeywords(StageKeywords, total=False):
    beta1_power: float | None


class _AdaFomKeywords(_GenericKeywords, total=False):
    lr_power: float | None


class _SingleBeta(Optimizer):
    """Its `momentum`, once set, takes the place of `beta1`: cyclic schedulers write that name."""

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        if param_group["momentum"] is None:
            del param_group["momentum"]  # torch.distributed.checkpoint would want it in old files

    def _configure(self, group: Group) -> GroupConfig:
        momentum = group.get("momentum")
        return super()._configure(group if momentum is None else group | {"beta1": momentum})


class AdaFom(_SingleBeta):
    """Adagrad with momentum (Chen et al., 2019). At the step t, with no bias correction::

        m = β1 m + (1 - β1) g           v = the plain mean of all t values of g²
        θ = θ - α m / (√v + eps)

    Its analysis has the rate fall as 1/√t, which is `lr_power=0.5`. `momentum`, which torch's
    cyclic schedulers write, takes the place of `beta1`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        beta1: Number = 0.9,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        momentum: Number | None = None,
        **keywords: Unpack[_AdaFomKeywords],
    ) -> None:
        common = _common(lr, eps, weight_decay, decoupled_weight_decay, maximize)
        super().__init__(params, common | {"beta1": beta1, "momentum": momentum}, keywords)

    def _rule(self, group: Group) -> Rule:
        return rules.AdaFom(rising_beta1=group["beta1_power"] is not None)


class GenericAdam(_SingleBeta):
    """Adam with a β2 that tends to one (Zou et al., 2019). At the step t, with no correction::

        β2 = 1 - theta / t^r            α = lr / t^s

    `s` takes the place of `lr_power`, and counts from t where that counts from t - 1.
    theta = r = 1 is `AdaFom`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        beta1: Number = 0.9,
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        theta: float = 1.0,
        r: float = 1.0,
        s: float = 0.5,
        decoupled_weight_decay: bool = False,
        maximize: bool = False,
        momentum: Number | None = None,
        **keywords: Unpack[_GenericKeywords],
    ) -> None:
        common = _common(lr, eps, weight_decay, decoupled_weight_decay, maximize)
        own = {"beta1": beta1, "momentum": momentum, "theta": theta, "r": r, "s": s}
        super().__init__(params, common | own, keywords)

    def _rule(self, group: Group) -> Rule:
        return rules.GenericAdam(rising_beta1=group["beta1_power"] is not None)
