"""Adam and AdamW."""

from typing import Any, Unpack, cast

import torch
from torch.optim.optimizer import ParamsT

from nearone import rules
from nearone.optim.base import MomentKeywords, Number, Optimizer, Preset
from nearone.optim.groups import Group
from nearone.schedules import Correction, Schedule, Settings


class MomentOptimizer(Optimizer):
    """The optimizers that keep Adam's two averages, with `betas`, and so take all its schedules."""

    _keywords = frozenset(MomentKeywords.__annotations__)

    def _rule(self, group: Group, maximum: rules.Maximum) -> rules.Rule:
        return rules.Adam(maximum)

    def _preset(self, group: Group) -> Preset:
        if group["monotone"] and group.get("amsgrad"):
            raise ValueError(
                "monotone and amsgrad are two forms of the running maximum; choose one. "
                "monotone is the paper's Condition (1.9), and amsgrad is torch's."
            )
        maximum: rules.Maximum = "raw" if group.get("amsgrad") else "none"
        beta1, beta2 = group["betas"]
        return Preset(
            self._rule(group, "corrected" if group["monotone"] else maximum),
            Settings(beta1=beta1, beta2=beta2, eps=group["eps"]),
            Schedule(
                beta1="constant" if group["beta1_power"] is None else "rising",
                beta2="constant" if group["beta2_power"] is None else "rising",
                correction=group["bias_correction"],
            ),
        )


class Adam(MomentOptimizer):
    """A drop-in for `torch.optim.Adam`, and Algorithm 1 of Iiduka's paper.

    At the step k = 0, 1, ..., with the gradient g::

        m = β1 m + (1 - β1) g               m̂ = m / (1 - β1^(k+1))
        v = β2 v + (1 - β2) g²              v̂ = v / (1 - β2^(k+1))
        θ = θ - α m̂ / (√v̂ + eps)

    The arguments up to `decoupled_weight_decay` are torch's. `foreach`, `fused` and `capturable`
    are accepted and change nothing. `eps` may be 0: a weight whose v̂ is 0 then stays where it is.
    The power laws below take k = 1 at the first step too.

    Args:
        lr_power: a, for α = lr / k^a. LR schedulers compose with it.
        beta1_power: b1, for β1 = 1 - k^-b1 in place of `betas[0]`.
        beta2_power: b2, for β2 = (1 - k^-b2)^(1/(k+1)) in place of `betas[1]`.
        monotone: use the largest v̂ so far, which is Condition (1.9) and optax's AMSGrad.
            `amsgrad` takes the largest v and corrects it afterwards, so its v̂ can fall.
        bias_correction: "power" is as above. "product" puts the product of the betas used so far
            in place of β^(k+1), which stays right when they change. "none" with `amsgrad=True` is
            the AMSGrad of Reddi et al.
        state_dtype: the dtype of m and v. `torch.bfloat16` halves their memory and traffic.
        max_grad_norm: clip the norm of the gradient over all groups, as `clip_grad_norm_` does,
            but inside the step and leaving `.grad` alone. See `grad_norm`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        lr_power: float | None = None,
        beta1_power: float | None = None,
        beta2_power: float | None = None,
        monotone: bool = False,
        bias_correction: Correction = "power",
        state_dtype: torch.dtype | str | None = None,
        max_grad_norm: float | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        keywords = {
            "lr_power": lr_power,
            "beta1_power": beta1_power,
            "beta2_power": beta2_power,
            "monotone": monotone,
            "bias_correction": bias_correction,
            "state_dtype": state_dtype,
            "max_grad_norm": max_grad_norm,
        }
        super().__init__(params, defaults, keywords)


class AdamW(Adam):
    """A drop-in for `torch.optim.AdamW`: `Adam`, whose step also takes α · weight_decay · θ.

    Under `lr_power` that α is the scheduled one. All of `Adam`'s keywords apply.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        betas: tuple[Number, Number] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **keywords: Unpack[MomentKeywords],
    ) -> None:
        # Wrappers rebuild an optimizer from its `defaults`, which hold this entry.
        if not cast(Group, keywords).pop("decoupled_weight_decay", True):
            raise ValueError("AdamW's weight decay is decoupled; for coupled decay use Adam.")
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=True,
            **keywords,
        )

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # as in torch, even after a checkpoint of Adam's
            group["decoupled_weight_decay"] = True
