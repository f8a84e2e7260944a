"""The tensors of one device that go through its fused kernel, and the guard on their addresses."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from nearone.kernels import layout
from nearone.kernels.program import Task
from nearone.optim.groups import GroupTable
from nearone.optim.programs import WEIGHTS, norm_task

_address = Tensor.data_ptr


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
        self,
        tasks: Sequence[Task],
        held: Sequence[Any],
        gradients: Sequence[Tensor | None],
        groups: GroupTable,
    ) -> None:
        """`held` lists the parameters and then every value in the optimizer's state."""
        # Numba takes a while to import, and only this back end needs it.
        from nearone.kernels.cpu.batch import CpuBatch

        self.positions = [task.position for task in tasks]
        self.pick = picker(self.positions)
        places = {id(value): place for place, value in enumerate(held)}
        vectors = [v for task in tasks for v in task.vectors.values()]
        counters = [c for task in tasks for c in task.counters.values()]
        self._pick_vectors = picker([places[id(v)] for v in vectors if id(v) in places])
        self._pick_counters = picker([places[id(c)] for c in counters if id(c) in places])
        self._unlisted = [tensor for tensor in vectors + counters if id(tensor) not in places]

        watched = self._pick_vectors(held)
        self._addresses = list(map(_address, (*watched, *self._pick_counters(held))))
        filled = self._filled(self.pick(gradients), held)
        self._guards = TensorGuards(
            *watched, *filled, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        sizes = [_real_size(task.vectors[WEIGHTS]) for task in tasks]
        self.step = CpuBatch(tasks, sizes, groups.table)
        if groups.max_grad_norm is not None:
            self.norm = CpuBatch([norm_task(task) for task in tasks], sizes, groups.table)

    def _filled(self, gradients: Sequence[Tensor | None], held: Sequence[Any]) -> list[Tensor]:
        """A gradient that is missing is stood in for, so that it does not force a new plan."""
        return [
            weights.detach() if gradient is None else gradient
            for gradient, weights in zip(gradients, self.pick(held), strict=True)
        ]

    def gradient_addresses(
        self, held: Sequence[Any], all_gradients: Sequence[Tensor | None]
    ) -> list[int] | None:
        """The addresses to run with, 0 for no gradient. None if any tensor is not as it was.

        The guards compare type, dtype, device, sizes, strides, and flags such as sparse.
        """
        watched, gradients = self._pick_vectors(held), self.pick(all_gradients)
        missing = 0
        if not self._guards.check(*watched, *gradients):
            missing = sum(gradient is None for gradient in gradients)
            if not (missing and self._guards.check(*watched, *self._filled(gradients, held))):
                return None
        try:
            if list(map(_address, (*watched, *self._pick_counters(held)))) != self._addresses:
                return None
        except TypeError:  # a counter has been replaced by a plain number
            return None
        addresses = addresses_of(gradients) if missing else list(map(_address, gradients))
        return addresses if addresses.count(0) == missing else None

    def first_addresses(self, all_gradients: Sequence[Tensor | None]) -> list[int]:
        return addresses_of(self.pick(all_gradients))


def addresses_of(gradients: Sequence[Any]) -> list[int]:
    return [0 if gradient is None else gradient.data_ptr() for gradient in gradients]


def _real_size(tensor: Tensor) -> int:
    return tensor.numel() * (2 if torch.is_complex(tensor) else 1)
