"""Tensors that go through a fused kernel in one call."""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nearone.kernels import layout
from nearone.kernels.cpu.batch import CpuBatch
from nearone.kernels.gpu.batch import GpuBatch, triton_works
from nearone.kernels.program import Task, real_view
from nearone.optim.groups import GroupTable
from nearone.optim.programs import WEIGHTS, norm_task


def card_of(weights: Tensor) -> torch.device | None:
    """The device, if the GPU back end is the one for it."""
    return weights.device if weights.is_cuda and triton_works() else None


def can_fuse(task: Task, gradient: Tensor | None) -> bool:
    weights, *others = task.vectors.values()
    has_kernel = weights.is_cpu or card_of(weights) is not None
    return has_kernel and layout.line_up(
        weights, others if gradient is None else [gradient, *others]
    )


def set_key(task: Task) -> Hashable:
    """Tasks with the same key are done in one call."""
    card = card_of(task.vectors[WEIGHTS])
    return card and (card, task.program.schedule, task.program.dtypes)


def _picker(indices: Sequence[int]) -> Callable[[list[Any]], list[Any]]:
    """A quick way to take these items of a list."""
    first = indices[0]
    if list(indices) == list(range(first, first + len(indices))):
        return itemgetter(slice(first, first + len(indices)))
    take = itemgetter(*indices)
    return lambda items: list(take(items))


class FusedSet:
    """Holds addresses and no tensors, so that what the user replaces or offloads is freed."""

    def __init__(
        self, tasks: Sequence[Task], gradients: NDArray[np.int64], groups: GroupTable
    ) -> None:
        """Each run takes the gradients' addresses from `gradients`."""
        self.positions = np.array([task.position for task in tasks])
        self.pick = _picker(self.positions.tolist())
        weights = [task.vectors[WEIGHTS] for task in tasks]
        self.card = card = card_of(weights[0])
        sizes = [real_view(tensor).numel() for tensor in weights]

        def batch(tasks: Sequence[Task]) -> Any:
            if card is None:
                return CpuBatch(tasks, sizes, gradients, groups.table)
            return GpuBatch(tasks, sizes, gradients, groups.table, groups.tensors, card)

        self.step = batch(tasks)
        if groups.max_grad_norm is not None:
            self.norm = batch([norm_task(task) for task in tasks])
