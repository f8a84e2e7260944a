"""The points that the measures are taken against."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nearone.engine.parameters import ParameterInfo
from nearone.engine.sharding import shard_like

Reference = Mapping[str, Any] | Iterable[Tensor]


def plain_name(name: str) -> str:
    """Without what `torch.compile` puts into it."""
    return name.replace("_orig_mod.", "")


def resolve(
    reference: Reference, infos: Sequence[ParameterInfo], needed: Iterable[int]
) -> dict[int, Tensor]:
    """The reference's tensor for each position that it has. It must have the `needed` ones."""
    if isinstance(reference, Mapping):
        by_name = {plain_name(key): tensor for key, tensor in reference.items()}
        found = {e.position: by_name[n] for e in infos if (n := plain_name(e.name)) in by_name}
        for position in sorted(set(needed) - found.keys()):
            raise ValueError(
                f"The reference has no entry {infos[position].name!r}. Give the monitor the "
                "`model` whose state_dict this is, or give a list in the optimizer's order."
            )
    else:
        found = dict(enumerate([reference] if isinstance(reference, Tensor) else reference))
        if len(found) != len(infos):
            raise ValueError(
                f"The reference has {len(found)} tensors and the optimizer {len(infos)}. "
                "Give one for each parameter, in the optimizer's order."
            )
    return {position: _checked(tensor, infos[position]) for position, tensor in found.items()}


def _checked(tensor: Any, info: ParameterInfo) -> Tensor:
    parameter = info.parameter
    if not isinstance(tensor, Tensor) or tensor.shape != parameter.shape:
        got = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise ValueError(
            f"The reference for {info.name} must be a tensor of shape {tuple(parameter.shape)}, "
            f"got {got}."
        )
    wide = tensor.detach().to(torch.promote_types(tensor.dtype, parameter.dtype))
    return shard_like(wide, parameter)
