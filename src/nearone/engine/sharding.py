"""Parameters that are split over several processes."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook

from nearone.engine.groups import Group
from nearone.kernels.gpu.transfers import upload
from nearone.kernels.program import Floats
from nearone.kernels.reductions import Reduction
from nearone.torch_internals import is_dtensor, is_fsdp1_shard, local

Zero: TypeAlias = Any
"""A ZeroRedundancyOptimizer. Its `param_groups` have the parameters of all the processes."""


def local_gradient(parameter: Any) -> Any:
    """The gradient of this process's part of the parameter."""
    gradient = parameter.grad
    if is_dtensor(gradient) and gradient.placements != parameter.placements:
        # Tensor parallelism leaves partial sums.
        whole = gradient.redistribute(placements=parameter.placements)
        gradient = parameter.grad = whole.clone()  # once, and waited for
    return local(gradient)


def shard_like(tensor: Tensor, parameter: Any) -> Tensor:
    """A whole or a distributed tensor, cut into the same parts as the parameter."""
    if not is_dtensor(parameter):
        return tensor
    from torch.distributed.tensor import distribute_tensor  # slow to import

    mesh, placements = parameter.device_mesh, parameter.placements
    if is_dtensor(tensor):
        return cast(Any, tensor).redistribute(mesh, placements)  # type: ignore[no-any-return]
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def _is_flat(parameter: Tensor) -> bool:
    return not is_lazy(parameter) and parameter.dim() == 1


class GivenParameters:
    """The parameters that an optimizer was given, to tell when a library has swapped them."""

    def __init__(self) -> None:
        self._ids: set[int] = set()
        self._group_count, self._are_flat = 0, True

    def add(self, group: Group) -> None:
        self._ids.update(map(id, group["params"]))
        self._group_count += 1
        self._are_flat &= all(map(_is_flat, group["params"]))

    def refuse_hidden_shards(self, groups: Sequence[Group], what: str) -> None:
        """Raise if a norm over the groups would miss a part of the model."""
        parameters = [parameter for group in groups for parameter in group["params"]]
        if any(map(is_fsdp1_shard, parameters)):
            raise ValueError(
                f"Under FullyShardedDataParallel, {what} would see only this process's shards. "
                "Shard the model with fully_shard, or do without it."
            )
        # DeepSpeed puts a flat partition in the place of each group, and steps one at a time.
        are_partitions = (
            all(len(group["params"]) <= 1 for group in groups)
            and all(map(_is_flat, parameters))
            and (len(parameters) < len(self._ids) or not self._are_flat)
        )
        is_partial = are_partitions or len(groups) < self._group_count
        if is_partial and not self._ids <= set(map(id, parameters)):
            raise ValueError(
                "The optimizer's groups have been taken out or replaced by flat partitions, as "
                f"DeepSpeed does, so {what} would see only a part of the model at a time. Do "
                "without it, and clip with DeepSpeed's gradient_clipping. If you removed them "
                "yourself, build a new optimizer for the parameters that remain."
            )


def is_first_rank() -> bool:
    return not _is_distributed() or distributed.get_rank() == 0


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized()


class Sharding:
    """Which processes hold the other parts of each parameter. False if there are none.

    A replicated tensor has no other parts, so a total counts it once.
    """

    def __init__(self, parameters: Sequence[Any], zero: Zero | None = None) -> None:
        """Under `zero`, one process has all of a parameter and the others have an empty part."""
        self.parameter_count, self._zero = len(parameters), zero
        self._device = torch.device("cpu")
        self.positions: dict[Any, list[int]] = defaultdict(list)
        """For each process group, the parameters that are split over it."""
        if zero:
            self._device = next(p.device for group in zero.param_groups for p in group["params"])
            self.positions[zero.process_group] = list(range(len(parameters)))
        for position, parameter in enumerate(parameters):
            for axis, placement in enumerate(getattr(parameter, "placements", ())):
                mesh = parameter.device_mesh
                if not placement.is_replicate() and mesh.size(axis) > 1:
                    self.positions[mesh.get_group(axis)].append(position)
                    self._device = torch.device(mesh.device_type)

    def __bool__(self) -> bool:
        return bool(self.positions)

    def combine(self, table: Floats, reductions: Sequence[Reduction]) -> Floats:
        """Turn parts' totals into whole tensors', in place. It is a collective.

        The first axis has a reduction for each entry, and the last is by position.
        """
        for group, positions in self.positions.items():
            mine = torch.tensor(table[..., positions], device=self._device).contiguous()
            parts = [torch.empty_like(mine) for _ in range(group.size())]
            distributed.all_gather(parts, mine, group)
            gathered = torch.stack(parts, dim=1).cpu().numpy()
            for row, reduction, by_rank in zip(table, reductions, gathered, strict=True):
                row[..., positions] = reduction.numpy.reduce(by_rank)
        return table

    def sum(self, parts: Sequence[tuple[Any, Any]]) -> Tensor:
        """The sum of all processes' values, given with their positions. It is a collective."""
        values = torch.zeros(self.parameter_count, dtype=torch.float64, device=self._device)
        for positions, part in parts:
            values[upload(positions, self._device)] = torch.as_tensor(part, device=self._device)
        if self._zero:  # whose processes each have their own list of parameters
            distributed.all_reduce(total := values.sum(), group=self._zero.process_group)
            return total
        for group, positions in self.positions.items():
            index = upload(np.array(positions), self._device)
            distributed.all_reduce(split := values[index], group=group)
            values[index] = split
        return values.sum()


class ZeroFinder:
    """Finds the ZeroRedundancyOptimizer that wraps an optimizer, which gives it no sign of that.

    The wrapper's step comes first and runs torch's global hooks, so one of those can see it.
    """

    def __init__(self, optimizer: object) -> None:
        self.zero: Zero | None = None
        self._optimizer = weakref.ref(optimizer)
        self.stop: Callable[[], object] = lambda: None
        """To call at the optimizer's first step, as any global hook slows every step."""
        if _is_distributed():
            hook = register_optimizer_step_pre_hook(lambda outer, *_: self.consider(outer))
            self.stop = weakref.finalize(optimizer, hook.remove)

    def consider(self, outer: Any) -> None:
        if getattr(outer, "optim", self) is self._optimizer() and hasattr(outer, "process_group"):
            self.zero = weakref.proxy(outer)
