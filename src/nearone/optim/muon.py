"""Muon, alone as in torch, and together with AdamW for a whole model."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any, Unpack, cast

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from nearone.engine.directions import check_matrix
from nearone.engine.groups import Group
from nearone.optim.base import Number, Optimizer
from nearone.optim.checks import PACKED
from nearone.optim.keywords import Keywords
from nearone.optim.roles import Patterns, parameters_by_role
from nearone.rules import Rule
from nearone.rules import muon as rules
from nearone.rules.adam import Adam

_TORCH_EPS = 1e-7
_MOST_TORCH_STEPS, _MOST_FITTED_STEPS = 99, 8
_NAMES_SHOWN = 3


class Muon(Optimizer, torch.optim.Muon):
    """A drop-in for `torch.optim.Muon`, for matrices only. `Muon.for_model` takes a whole model.

    With the gradient g and the momentum μ::

        m = μ m + (1 - μ) g
        u = μ m + (1 - μ) g   with `nesterov`, and otherwise m
        θ = θ - α (weight_decay · θ + s · orthogonalize(u))

    `orthogonalize` divides u by its norm, or by `eps` if that is larger, and then applies
    a x + b x³ + c x⁵ to its singular values `ns_steps` times. s is √max(1, rows / columns), or
    0.2 √max(rows, columns) with `adjust_lr_fn="match_rms_adamw"`. The arguments are torch's, and
    the keywords are as `Adam` describes them. No bound of Iiduka's paper covers it.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = _TORCH_EPS,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults, keywords)

    @staticmethod
    def for_model(
        model: nn.Module,
        lr: Number = 0.01,
        betas: tuple[Number, Number] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        *,
        muon: Patterns = (),
        adamw: Patterns = (),
        ns_steps: int = 3,
        **keywords: Unpack[Keywords],
    ) -> "MuonWithAdamW":
        """One optimizer for all of a model: Muon for its hidden layers, and AdamW for the rest.

        The settings mean what they do for AdamW. Norms and biases do not decay. There is a group
        for each role that parameters have, and `summary()` shows them.

        Args:
            muon, adamw: the matrices and kernels to give to each, whatever their role. A pattern
                such as "blocks.0" or "*_proj" matches any whole parts of a parameter's name.
            ns_steps: more iterations cost time, and reach smaller singular values.
        """
        groups = [
            {"params": named, "role": role.name, "use_muon": role.use_muon}
            | ({} if role.decays else {"weight_decay": 0.0})
            for role, named in parameters_by_role(model, muon, adamw).items()
        ]
        return MuonWithAdamW(groups, lr, betas, eps, weight_decay, ns_steps=ns_steps, **keywords)

    def _values(self, group: Group) -> Group:
        return super()._values(group) | {"decoupled_weight_decay": True}

    def _rule(self, group: Group) -> Rule:
        scaling, quintic = group["adjust_lr_fn"], group["ns_coefficients"]
        if scaling not in (None, "original", "match_rms_adamw"):
            raise ValueError(
                f"adjust_lr_fn must be None, 'original' or 'match_rms_adamw', got {scaling!r}."
            )
        if not _is_quintic(quintic):
            raise ValueError(f"ns_coefficients must be three finite numbers, got {quintic!r}.")
        count = _iterations(group, 0, _MOST_TORCH_STEPS)
        quintics = (cast(rules.Quintic, tuple(map(float, quintic))),) * count
        settings = rules.Orthogonalization(quintics, float(group["eps"]), scaling or "original")
        return rules.Muon(settings, bool(group["nesterov"]))

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, as in torch. Bad settings or shapes raise and add nothing."""
        if isinstance(param_group, dict) and not isinstance(param_group["params"], set):
            given = param_group["params"]
            param_group["params"] = members = [given] if isinstance(given, Tensor) else list(given)
            seen: set[int] = set()
            for place, member in enumerate(members):
                unnamed = f"parameter {place} of group {len(self.param_groups)}", member
                name, parameter = member if isinstance(member, tuple) else unnamed
                if id(parameter) in seen:  # torch would take a second step from the first's result
                    raise ValueError(f"{name} is listed twice. List each parameter once.")
                seen.add(id(parameter))
                if isinstance(parameter, Tensor):
                    self._check_parameter(parameter, name, param_group)
        super().add_param_group(param_group)

    def _check_parameter(self, parameter: Tensor, name: str, group: Group) -> None:
        if parameter.dim() != 2:
            raise ValueError(
                f"Muon only supports 2D parameters, and {name} has the shape "
                f"{tuple(parameter.shape)}. Muon.for_model(model) takes all of a model's."
            )
        check_matrix(parameter, name)


class MuonWithAdamW(Muon):
    """What `Muon.for_model` returns: Muon for the groups with `use_muon`, and AdamW for the others.

    `betas[0]` is the momentum of both. This Muon differs from torch's in two ways. Each iteration
    has a polynomial of its own, so that three do. And each row of the update is scaled to an RMS of
    0.2 lr, which is about AdamW's. With `state_dtype="packed"`, its momentum is kept in bf16.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: Number = 0.01,
        betas: tuple[Number, Number] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        *,
        use_muon: bool = False,
        ns_steps: int = 3,
        **keywords: Unpack[Keywords],
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "use_muon": use_muon,
            "ns_steps": ns_steps,
        }
        Optimizer.__init__(self, params, defaults, keywords)

    def _values(self, group: Group) -> Group:
        values = super()._values(group)
        if values["use_muon"] and values["state_dtype"] == PACKED:
            values["state_dtype"] = "bfloat16"
        if values["use_muon"]:
            del values["eps"]
        return values | {"momentum": values["beta1"]}

    def _rule(self, group: Group) -> Rule:
        count = _iterations(group, 1, _MOST_FITTED_STEPS)
        if not group["use_muon"]:
            return Adam()
        quintics = rules.fitted_quintics(count)
        return rules.Muon(rules.Orthogonalization(quintics, _TORCH_EPS, "rows", "schatten-4"))

    def _check_parameter(self, parameter: Tensor, name: str, group: Group) -> None:
        if (self.defaults | group)["use_muon"]:
            check_matrix(parameter, name)

    def summary(self, *, every_name: bool = False) -> str:
        """A line for each group, with its rule and its role. Frozen parameters are left out."""
        lines = []
        for index, group in enumerate(self.param_groups):
            params = group["params"]
            names = group.get("param_names") or [str(tuple(p.shape)) for p in params]
            trained = [(name, p) for name, p in zip(names, params, strict=True) if p.requires_grad]
            shown = [name for name, _ in (trained if every_name else trained[:_NAMES_SHOWN])]
            more = f" and {len(trained) - len(shown)} more" * (len(trained) > len(shown))
            if trained:
                lines.append(
                    f"{'Muon' if group['use_muon'] else 'AdamW':5}  "
                    f"{group.get('role', f'group {index}'):17} "
                    f"{sum(p.numel() for _, p in trained):>13,}  {', '.join(shown)}{more}"
                )
        return "\n".join(lines)


def _is_quintic(value: Any) -> bool:
    numbers = value.tolist() if hasattr(value, "tolist") else value
    is_triple = isinstance(numbers, Sequence) and len(numbers) == 3
    return is_triple and all(isinstance(x, Real) and math.isfinite(x) for x in numbers)


def _iterations(group: Group, least: int, most: int) -> int:
    count = group["ns_steps"]
    if not isinstance(count, Integral) or not least <= int(count) <= most:
        raise ValueError(f"ns_steps must be a whole number from {least} to {most}, got {count!r}.")
    return int(count)
