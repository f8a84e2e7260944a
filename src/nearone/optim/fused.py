"""The tensors of one device that go through its fused kernel, and the guard on their gradients."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from nearone.kernels import layout
from nearone.kernels.cpu.batch import CpuBatch
from nearone.kernels.program import Task, real_view
from nearone.optim.groups import GroupTable
from nearone.optim.programs import WEIGHTS, norm_task
from nearone.optim.shards import local


def can_fuse(task: Task, gradient: Tensor | None) -> bool:
    weights, *others = task.vectors.values()
    return weights.is_cpu and layout.line_up(
        weights, others if gradient is None else [gradient, *others]
    )


def picker(indices: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """A quick way to take these items of a list."""
    first = indices[0] if indices else 0
    if list(indices) == list(range(first, first + len(indices))):
        return itemgetter(slice(first, first + len(indices)))
    return itemgetter(*indices)


class FusedSet:
    """Holds addresses and no tensors, so that what the user replaces or offloads is freed."""

    def __init__(
        self, tasks: Sequence[Task], gradients: Sequence[Tensor | None], groups: GroupTable
    ) -> None:
        self.positions = np.array([task.position for task in tasks])
        self.pick = picker(self.positions.tolist())
        weights = [task.vectors[WEIGHTS] for task in tasks]
        self._guards = TensorGuards(
            *_filled(self.pick(gradients), weights),
            dynamic_dims_sizes=None,
            dynamic_dims_strides=None,
        )
        self._counters = [task.counters for task in tasks]  # some are in no state
        sizes = [real_view(tensor).numel() for tensor in weights]
        self.step = CpuBatch(tasks, sizes, groups.table)
        if groups.max_grad_norm is not None:
            self.norm = CpuBatch([norm_task(task) for task in tasks], sizes, groups.table)

    def gradient_addresses(
        self, all_gradients: Sequence[Tensor | None], parameters: Sequence[Tensor]
    ) -> list[int] | None:
        """The addresses to run with, 0 for no gradient. None if one is not laid out as it was.

        The guards compare type, dtype, device, sizes, strides, and flags such as sparse.
        """
        gradients = self.pick(all_gradients)
        if self._guards.check(*gradients):
            addresses, missing = list(map(Tensor.data_ptr, gradients)), 0
        elif self._guards.check(*_filled(gradients, self.pick(parameters))):
            addresses, missing = addresses_of(gradients), sum(g is None for g in gradients)
        else:
            return None
        return addresses if addresses.count(0) == missing else None


def _filled(gradients: Sequence[Tensor | None], weights: Sequence[Tensor]) -> list[Tensor]:
    """A missing gradient has a stand-in, so that it does not force a new plan."""
    pairs = zip(gradients, weights, strict=True)
    return [local(tensor).detach() if g is None else g for g, tensor in pairs]


def addresses_of(gradients: Sequence[Any]) -> list[int]:
    return [0 if gradient is None else gradient.data_ptr() for gradient in gradients]
