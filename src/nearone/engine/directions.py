"""Muon's matrix work, between a pass that fills its directions and the step that reads them.

It touches only tensors that the tasks hold, so nothing that another thread does can disturb it.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nearone.engine.parameters import ParameterInfo
from nearone.engine.sharding import shard_like
from nearone.kernels.newton_schulz import fastest_dtype, orthogonalize
from nearone.kernels.program import Program
from nearone.rules.muon import Orthogonalization
from nearone.torch_internals import foreach, is_dtensor, local

# The most elements in a batch. On a CPU it should stay in the cache, and on a GPU fill the device.
_CPU_BATCH, _DEVICE_BATCH = 2**18, 2**25
_copy_all = foreach("copy_")


class Direction(NamedTuple):
    info: ParameterInfo
    tensor: Tensor
    """This process's part, laid out like the weights. It means nothing between two steps."""
    lookahead: Program
    settings: Orthogonalization


def check_matrix(parameter: Tensor, name: str) -> None:
    """A kernel counts as a matrix with a row for each output."""
    if parameter.is_complex():
        raise TypeError(f"Muon does not support complex parameters, such as {name}. Use AdamW.")
    if parameter.dim() < 2:
        raise ValueError(
            f"Muon needs a matrix, and {name} has the shape {tuple(parameter.shape)}. Train it "
            "with AdamW, as Muon.for_model(model) does. If DeepSpeed or FullyShardedDataParallel "
            "has flattened it, shard the model with fully_shard."
        )


@torch.inference_mode(False)
def new_direction(info: ParameterInfo) -> Tensor:
    """It is bf16, as in torch, unless the weights are float64."""
    check_matrix(info.parameter, info.name)
    weights = local(info.parameter)
    dtype = torch.float64 if weights.dtype == torch.float64 else torch.bfloat16
    return torch.zeros_like(weights, dtype=dtype)


def by_kind(directions: Iterable[Direction | None]) -> list[list[Direction]]:
    """Those that can share a batch, in an order that is the same for every plan and process."""
    kinds: dict[Hashable, list[Direction]] = defaultdict(list)
    for each in sorted(filter(None, directions), key=lambda each: each.info.position):
        parameter = each.info.parameter
        if parameter.numel():
            form = type(parameter), parameter.shape, parameter.device, each.tensor.dtype
            kinds[form, each.settings].append(each)
    return list(kinds.values())


def orthogonalize_all(kinds: Sequence[Sequence[Direction]], gradients: Sequence[Any]) -> None:
    """In place, for the parameters that have a gradient. It is a collective for shards."""
    for kind in kinds:
        active = [each for each in kind if gradients[each.info.position] is not None]
        device, size = kind[0].tensor.device.type, kind[0].info.parameter.numel()
        count = max((_CPU_BATCH if device == "cpu" else _DEVICE_BATCH) // size, 1)
        casts = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        with torch.autocast(device, enabled=False) if casts else nullcontext():
            for start in range(0, len(active), count):
                _orthogonalize_batch(active[start : start + count])


def _orthogonalize_batch(directions: Sequence[Direction]) -> None:
    first, parts = directions[0], [each.tensor for each in directions]
    is_sharded = is_dtensor(first.info.parameter)
    wholes = list(map(_gathered, directions)) if is_sharded else parts
    stacked = torch.stack(wholes) if len(wholes) > 1 else wholes[0].unsqueeze(0)
    batch = stacked.flatten(2)
    batch = orthogonalize(batch.to(fastest_dtype(batch)), first.settings)
    results: Sequence[Tensor] = batch.reshape(stacked.shape).unbind()
    if is_sharded:
        pairs = zip(results, directions, strict=True)
        results = [local(shard_like(result, each.info.parameter)) for result, each in pairs]
    if _copy_all and len(parts) > 1:
        _copy_all(parts, results)
    else:
        for part, result in zip(parts, results, strict=True):
            part.copy_(result)


def _gathered(direction: Direction) -> Tensor:
    """Each process gathers a sharded matrix, and does all of the work on it."""
    from torch.distributed.tensor import DTensor  # slow to import

    parameter: Any = direction.info.parameter
    mesh, placements = parameter.device_mesh, parameter.placements
    whole = {"shape": parameter.shape, "stride": parameter.stride()}
    return DTensor.from_local(direction.tensor, mesh, placements, **whole).full_tensor()
