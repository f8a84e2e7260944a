"""Tensors that go through a fused kernel in one call, and the guard on their gradients."""

from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from nearone.kernels import layout
from nearone.kernels.cpu.batch import CpuBatch
from nearone.kernels.cpu.watch import Locator
from nearone.kernels.gpu.batch import GpuBatch, triton_works
from nearone.kernels.program import Task, real_view
from nearone.optim.groups import GroupTable
from nearone.optim.programs import WEIGHTS, norm_task
from nearone.optim.shards import local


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


def picker(indices: Sequence[int]) -> Callable[[list[Any]], list[Any]]:
    """A quick way to take these items of a list."""
    first = indices[0]
    if list(indices) == list(range(first, first + len(indices))):
        return itemgetter(slice(first, first + len(indices)))
    take = itemgetter(*indices)
    return lambda items: list(take(items))


class FusedSet:
    """Holds addresses and no tensors, so that what the user replaces or offloads is freed."""

    def __init__(
        self, tasks: Sequence[Task], gradients: list[Tensor | None], groups: GroupTable
    ) -> None:
        self.positions = np.array([task.position for task in tasks])
        self.pick = picker(self.positions.tolist())
        weights = [task.vectors[WEIGHTS] for task in tasks]
        models = _filled(self.pick(gradients), weights)
        self._guards = TensorGuards(*models, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self._locator, self._weights_locator = Locator(models), Locator(weights)
        self.missing = self._locator.locate(self.pick(gradients))
        """How many of its tensors have no gradient at this step."""
        self.card = card = card_of(weights[0])
        sizes, addresses = (
            [real_view(tensor).numel() for tensor in weights],
            self._locator.addresses,
        )

        def batch(tasks: Sequence[Task]) -> Any:
            if card is None:
                return CpuBatch(tasks, sizes, addresses, groups.table)
            return GpuBatch(tasks, sizes, addresses, groups.table, groups.tensors, card)

        self.step = batch(tasks)
        if groups.max_grad_norm is not None:
            self.norm = batch([norm_task(task) for task in tasks])

    def take(self, all_gradients: list[Tensor | None], parameters: list[Tensor]) -> bool:
        """Point the batches at this step's gradients. False if one is not laid out as it was.

        The guards compare type, dtype, device, sizes, strides, and flags such as sparse.
        """
        gradients, check = self.pick(all_gradients), self._guards.check
        if not (check(*gradients) or check(*_filled(gradients, self.pick(parameters)))):
            return False
        self.missing = self._locator.locate(gradients)
        return self.missing >= 0

    def follow_weights(self, parameters: list[Tensor]) -> bool:
        """Take the weights' new addresses, if that is all that it takes."""
        locator = self._weights_locator
        found = self.card is None and locator.locate(self.pick(parameters)) == 0
        return found and bool(self.step.move_first_vectors(locator.addresses))


def _filled(gradients: Sequence[Tensor | None], weights: Sequence[Tensor]) -> list[Tensor]:
    """A missing gradient has a stand-in, so that it does not force a new plan."""
    pairs = zip(gradients, weights, strict=True)
    return [local(tensor).detach() if g is None else g for g, tensor in pairs]
