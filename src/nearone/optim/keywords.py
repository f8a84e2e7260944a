"""The keywords that nearone adds to torch's signatures."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypedDict, Unpack, get_args, get_origin

import torch

from nearone.rules.adam import Correction


class StageKeywords(TypedDict, total=False):
    """Those of the stages around a rule, which every optimizer takes."""

    state_dtype: torch.dtype | str | None
    max_grad_norm: float | None
    ema_decay: float | None
    ema_power: float | None


class Keywords(StageKeywords, total=False):
    lr_power: float | None


class MomentKeywords(Keywords, total=False):
    """For the optimizers that follow the paper's schedules for both betas."""

    beta1_power: float | None
    beta2_power: float | None
    monotone: bool
    bias_correction: Correction


KEYWORD_DEFAULTS: Mapping[str, Any] = dict.fromkeys(MomentKeywords.__annotations__) | {
    "monotone": False,
    "bias_correction": "power",
}
"""A keyword left at its default is not written into the groups, so that they are exactly torch's,
as `torch.distributed.checkpoint` requires."""


def spell_out_keywords(constructor: Callable[..., None]) -> frozenset[str] | None:
    """Show the names in `**keywords: Unpack[...]` with their defaults, and return them.

    Tools such as LightningCLI read the signature, and would take them to be required.
    """
    signature = inspect.signature(constructor)
    *named, last = signature.parameters.values()
    if get_origin(last.annotation) is not Unpack:
        return None
    types = get_args(last.annotation)[0].__annotations__
    named += [
        inspect.Parameter(name, last.KEYWORD_ONLY, default=KEYWORD_DEFAULTS[name], annotation=kind)
        for name, kind in types.items()
    ]
    constructor.__signature__ = signature.replace(parameters=named)  # type: ignore[attr-defined]
    return frozenset(types)
