"""Parameters that are spread over several processes."""

import sys
import traceback
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from torch import Tensor, distributed

from nearone.kernels.gpu.transfers import upload
from nearone.kernels.program import REDUCE, Floats, Reduction


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Any:
    """This process's part of a DTensor; anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def local_gradient(parameter: Any) -> Tensor | None:
    """The gradient of this process's part of the parameter."""
    gradient = parameter.grad
    if is_distributed(gradient) and gradient.placements != parameter.placements:
        # Tensor parallelism leaves partial sums.
        whole = gradient.redistribute(placements=parameter.placements)
        gradient = parameter.grad = whole.clone()  # once, and waited for
    return local(gradient)  # type: ignore[no-any-return]


def spread_like(tensor: Tensor, parameter: Any) -> Tensor:
    """A whole or a distributed tensor, cut into the same parts as the parameter."""
    if not is_distributed(parameter):
        return tensor
    from torch.distributed.tensor import distribute_tensor  # slow to import

    mesh, placements = parameter.device_mesh, parameter.placements
    if is_distributed(tensor):
        return cast(Any, tensor).redistribute(mesh, placements)  # type: ignore[no-any-return]
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def refuse_hidden_shards(parameters: Iterable[Tensor], what: str) -> None:
    """FSDP1 passes its shards off as whole tensors."""
    if any(hasattr(p, "_is_flat_param") or hasattr(p, "_fsdp_flattened") for p in parameters):
        raise ValueError(
            f"Under FullyShardedDataParallel, {what} would see only this process's shards. "
            "Shard the model with fully_shard, or do without it."
        )


def is_first_rank() -> bool:
    return not (distributed.is_available() and distributed.is_initialized()) or (
        distributed.get_rank() == 0
    )


class Spread:
    """Which processes hold the other parts of each parameter. False if there are none.

    A replicated tensor has no other parts, so a total counts it once.
    """

    def __init__(self, parameters: Sequence[Any], zero: "Zero | None" = None) -> None:
        """Under `zero`, one process has all of a parameter and the others have an empty part."""
        self._count, self._zero = len(parameters), zero
        self._device = zero._default_device if zero else torch.device("cpu")
        self.positions: dict[Any, list[int]] = defaultdict(list)
        """For each process group, the parameters that are split over it."""
        if zero:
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
                row[..., positions] = REDUCE[reduction].reduce(by_rank)
        return table

    def sum(self, parts: Sequence[tuple[Any, Any]]) -> Tensor:
        """The sum of all processes' values, given with their positions. It is a collective."""
        values = torch.zeros(self._count, dtype=torch.float64, device=self._device)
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


Zero: TypeAlias = Any
"""A ZeroRedundancyOptimizer. Its `param_groups` have the parameters of all the processes."""


def calling_zero() -> Zero | None:
    """The ZeroRedundancyOptimizer that is building an optimizer just now, if any.

    It hands each one a part of the parameters, and no sign of that. Only the stack shows it.
    """
    frame = _caller_in("torch.distributed.optim.zero_redundancy_optimizer")
    return frame and weakref.proxy(frame.f_locals["self"])


def is_checkpoint_rehearsal() -> bool:
    """torch.distributed.checkpoint steps a fresh optimizer once, only to create its state."""
    return _caller_in("torch.distributed.checkpoint.state_dict") is not None


def _caller_in(module: str) -> Any:
    frames = traceback.walk_stack(sys._getframe()) if module in sys.modules else ()
    return next((f for f, _ in frames if f.f_globals.get("__name__") == module), None)
