"""Parameters that are spread over several processes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor, distributed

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
        gradient = gradient.redistribute(placements=parameter.placements)
        return gradient.to_local().clone()  # type: ignore[no-any-return]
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


def is_first_rank() -> bool:
    return not (distributed.is_available() and distributed.is_initialized()) or (
        distributed.get_rank() == 0
    )


class Spread:
    """Which processes hold the other parts of each parameter. False if there are none.

    A replicated tensor has no other parts, so a total counts it once.
    """

    def __init__(self, parameters: Sequence[Any]) -> None:
        self.positions: dict[tuple[Any, torch.device], list[int]] = defaultdict(list)
        """For each process group and its device, the parameters that are split over it."""
        for position, parameter in enumerate(parameters):
            for axis, placement in enumerate(getattr(parameter, "placements", ())):
                mesh = parameter.device_mesh
                if not placement.is_replicate() and mesh.size(axis) > 1:
                    key = mesh.get_group(axis), torch.device(mesh.device_type)
                    self.positions[key].append(position)

    def __bool__(self) -> bool:
        return bool(self.positions)

    def combine(self, table: Floats, reductions: Sequence[Reduction]) -> Floats:
        """Turn parts' totals into whole tensors', in place. It is a collective.

        The first axis has a reduction for each entry, and the last is by position.
        """
        for (group, device), positions in self.positions.items():
            mine = torch.tensor(table[..., positions], device=device).contiguous()
            parts = [torch.empty_like(mine) for _ in range(group.size())]
            distributed.all_gather(parts, mine, group)
            gathered = torch.stack(parts, dim=1).cpu().numpy()
            for row, reduction, by_rank in zip(table, reductions, gathered, strict=True):
                row[..., positions] = REDUCE[reduction].reduce(by_rank)
        return table
