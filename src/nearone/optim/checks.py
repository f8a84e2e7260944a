"""Check a parameter group's settings, before any tensor changes."""

import math
from collections.abc import Callable, Mapping
from typing import Any, get_args

import torch

from nearone.optim.keywords import KEYWORD_DEFAULTS
from nearone.rules import Moments, Rule
from nearone.rules.adam import Correction

_Range = tuple[str, Callable[[float], bool]]
_NOT_NEGATIVE: _Range = ("finite and at least 0", lambda x: 0 <= x < math.inf)
_POSITIVE: _Range = ("finite and above 0", lambda x: 0 < x < math.inf)
_FINITE: _Range = ("finite", math.isfinite)
_BETA: _Range = ("at least 0 and below 1", lambda x: 0 <= x < 1)
_RANGES: Mapping[str, _Range] = {
    **dict.fromkeys(["lr", "eps", "weight_decay", "momentum", "lr_decay"], _NOT_NEGATIVE),
    **dict.fromkeys(
        ["momentum_decay", "lr_power", "initial_accumulator_value", "r", "s"], _NOT_NEGATIVE
    ),
    **dict.fromkeys(["beta1_power", "beta2_power"], _POSITIVE),
    **dict.fromkeys(["betas[0]", "betas[1]", "beta1", "ema_decay"], _BETA),
    **dict.fromkeys(["ema_power", "warmup_steps", "weight_lr_power"], _NOT_NEGATIVE),
    "alpha": ("from 0 to 1", lambda x: 0 <= x <= 1),
    "theta": ("above 0 and at most 1", lambda x: 0 < x <= 1),
    "partial": ("above 0 and at most 0.5", lambda x: 0 < x <= 0.5),
    "dampening": _FINITE,
    "max_grad_norm": ("above 0", lambda x: x > 0),
}
SCHEDULED = ("lr", "weight_decay", "momentum")
"""A schedule can take these below 0, and torch steps on. Only a constructor refuses that."""
PACKED = "packed"
_STATE_DTYPES = ("bfloat16", "float32", "float64")


def number(name: str, value: Any, *, differentiable: bool = False, initial: bool = False) -> Any:
    """The setting as a float in its range.

    A tensor stays one if autograd is to follow it, or if it is on another device. There it goes
    unchecked, since reading it would make the host wait.
    """
    if isinstance(value, torch.Tensor):
        if value.numel() != 1:
            raise ValueError(f"A tensor {name} must have 1 element, got {value.numel()}.")
        if not value.is_cpu:
            return value.reshape(())
        checked = number(name, value.item(), initial=initial)
        return value.reshape(()).double() if differentiable and value.requires_grad else checked
    if not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, got {value!r}.")
    description, holds = _FINITE if name in SCHEDULED and not initial else _RANGES[name]
    if not holds(float(value)):
        raise ValueError(f"Invalid {name}: it must be {description}, got {value}.")
    return float(value)


def dtype_name(state_dtype: torch.dtype | str) -> str:
    """The groups keep a dtype by name, as plain data."""
    name = str(state_dtype).removeprefix("torch.")
    if name not in (*_STATE_DTYPES, PACKED):
        why = ", in which squared gradients underflow" if name == "float16" else ""
        raise ValueError(
            f"state_dtype must be None, {PACKED!r} or one of "
            f"torch.{', torch.'.join(_STATE_DTYPES)}, got {name}{why}."
        )
    return name


def checked(
    group: Mapping[str, Any], names: Mapping[str, Any], *, initial: bool = False
) -> dict[str, Any]:
    """The group's values for `names` and our keywords, each in its range.

    `betas` is also given as "beta1" and "beta2".
    """
    values = {name: group.get(name, default) for name, default in KEYWORD_DEFAULTS.items()}
    values |= {name: group.get(name, names[name]) for name in names.keys() - values.keys()}
    differentiable = bool(values.get("differentiable"))
    optional = (*KEYWORD_DEFAULTS, *["momentum"] * ("beta1" in names))
    for name in values.keys() & _RANGES.keys():
        if values[name] is not None or name not in optional:
            values[name] = number(
                name, values[name], differentiable=differentiable, initial=initial
            )
    if "betas" in values:
        betas = values["betas"]
        if not hasattr(betas, "__len__") or len(betas) != 2:
            raise ValueError(f"betas must be a pair such as (0.9, 0.999), got {betas!r}.")
        for i in range(2):
            values[f"beta{i + 1}"] = number(f"betas[{i}]", betas[i], differentiable=differentiable)
    if values["bias_correction"] not in get_args(Correction):
        raise ValueError(
            f"bias_correction must be one of {', '.join(map(repr, get_args(Correction)))}, "
            f"got {values['bias_correction']!r}."
        )
    if values["state_dtype"] is not None:
        values["state_dtype"] = dtype_name(values["state_dtype"])
    if values["ema_decay"] is not None and values["ema_power"] is not None:
        raise ValueError(
            "ema_decay and ema_power are two ways to set the decay of one average; choose one."
        )
    return values


def storage(values: Mapping[str, Any], rule: Rule) -> tuple[torch.dtype | None, Moments | None]:
    """The dtype of the rule's buffers, and those of them that are packed instead."""
    name = values["state_dtype"]
    if name != PACKED:
        return name and getattr(torch, name), None
    if rule.moments() is None:
        raise ValueError(
            f"state_dtype={PACKED!r} stores Adam's two moments together, and this optimizer does "
            "not have both. Use state_dtype=torch.bfloat16, which takes 2 bytes for each buffer."
        )
    if values.get("differentiable"):
        raise ValueError(
            f"Autograd cannot follow state_dtype={PACKED!r}; drop that or differentiable=True."
        )
    return torch.bfloat16, rule.moments()


def in_use(setting: Any) -> bool:
    """Whether a number's term is needed. A tensor may be unreadable, or need its derivative."""
    return isinstance(setting, torch.Tensor) or bool(setting)
