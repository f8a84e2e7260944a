"""Adam and AdamW."""

from typing import Any, Unpack, cast

import torch
from torch.optim.optimizer import ParamsT

from nearone.engine.groups import Group
from nearone.optim.base import Number, Optimizer
from nearone.optim.keywords import MomentKeywords
from nearone.rules import adam as rules


def adam_options(group: Group, maximum: rules.Maximum = "none") -> dict[str, Any]:
    """The fields of `rules.Adam` that a group chooses. `maximum` is its default running one."""
    if group["monotone"] and group.get("amsgrad"):
        raise ValueError(
            "monotone and amsgrad are two forms of the running maximum; choose one. "
            "monotone is the paper's Condition (1.9), and amsgrad is torch's."
        )
    return {
        "maximum": "corrected" if group["monotone"] else "raw" if group.get("amsgrad") else maximum,
        "correction": group["bias_correction"],
        "rising_beta1": group["beta1_power"] is not None,
        "rising_beta2": group["beta2_power"] is not None,
    }


class Adam(Optimizer, torch.optim.Adam):
    """A drop-in for `torch.optim.Adam`, and Algorithm 1 of doi:10.1007/s11075-023-01575-0.

    At the step k = 0, 1, ..., with the gradient g::

        m = β1 m + (1 - β1) g               m̂ = m / (1 - β1^(k+1))
        v = β2 v + (1 - β2) g²              v̂ = v / (1 - β2^(k+1))
        θ = θ - α m̂ / (√v̂ + eps)

    The arguments up to `decoupled_weight_decay` are torch's. `foreach`, `fused` and `capturable`
    change no result. `eps` may be 0: a weight whose v̂ is 0 then stays where it is.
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
        state_dtype: the dtype of m and v. `torch.bfloat16` halves their memory and traffic,
            and "packed" keeps the two in 2 bytes together. See `unpacked_state_dict`.
        max_grad_norm: clip the norm of the gradient over all groups, as `clip_grad_norm_` does,
            but inside the step and leaving `.grad` alone. A NaN or infinite norm skips the step,
            with a warning. See `grad_norm`.
        ema_decay: keep a moving average of the weights with this decay. See `averaged`.
        ema_power: γ, for such an average whose decay at the step t is (1 - 1/t)^(γ+1).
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
        **keywords: Unpack[MomentKeywords],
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
        super().__init__(params, defaults, keywords)

    def _rule(self, group: Group) -> rules.Adam:
        return rules.Adam(**adam_options(group))


class AdamW(Adam, torch.optim.AdamW):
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
