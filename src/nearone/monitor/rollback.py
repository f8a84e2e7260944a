"""Notice that a tool has put the optimizer and the weights back, and go back with them.

Rate finders and recovery from a spike save `optimizer.state_dict()`, train on, and restore it
without a word to the monitor. So the monitor notes each such save, and knows it again by the
optimizer's step count and a checksum of the weights.
"""

import copy
import tempfile
import weakref
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from nearone.kernels import layout
from nearone.kernels.program import KERNEL_DTYPES
from nearone.monitor.buffers import ParameterBuffers
from nearone.monitor.state import MonitorState
from nearone.monitor.windows import OpenWindow
from nearone.torch_internals import local

_MOST_SAVES = 1000
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _DiskCopy:
    """A copy of some tensors in a temporary file. One in memory would double the monitor's."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for tensor in tensors:
            np.save(self._file, tensor.reshape(-1).contiguous().view(torch.uint8).cpu().numpy())

    def copy_to(self, tensors: Sequence[Tensor]) -> None:
        self._file.seek(0)
        for tensor in tensors:
            saved = torch.from_numpy(np.load(self._file))
            tensor.copy_(saved.view(tensor.dtype).view(tensor.shape))


class _Snapshot(NamedTuple):
    steps: int
    parameters: list[int]
    state: MonitorState
    waiting: list[Any]
    """The steps that `state` has not taken in yet."""
    positions: list[int]
    unmoved: set[int]
    buffers: _DiskCopy | None
    """Only the full level's change at each step."""


class Savepoints:
    """Each save is remembered by its step. Only the latest has a snapshot of the monitor."""

    def __init__(self, buffers: ParameterBuffers) -> None:
        self._buffers = buffers
        self._steps: OrderedDict[tuple[float, int], int] = OrderedDict()
        self._latest: _Snapshot | None = None

    def __bool__(self) -> bool:
        return bool(self._steps)

    def clear(self) -> None:
        self._steps.clear()
        self._latest = None

    def save(
        self, optimizer_state: Mapping[Any, Any], state: MonitorState, waiting: Sequence[Any]
    ) -> None:
        steps, buffers = state.steps + len(waiting), self._buffers
        self._steps[self._count(optimizer_state), self._checksum()] = steps
        if len(self._steps) > _MOST_SAVES:
            self._steps.popitem(last=False)
        positions, self._latest = list(buffers.by_position), None
        with suppress(OSError):  # without room for its snapshot, this save is like an earlier one
            self._latest = _Snapshot(
                steps,
                self._parameter_ids(),
                copy.deepcopy(state),
                list(waiting),
                positions,
                set(buffers.unmoved),
                _DiskCopy(self._tensors(positions)) if state.full and positions else None,
            )

    def restored_step(self, optimizer_state: Mapping[Any, Any], steps: int) -> int | None:
        """The step before `steps` to which the optimizer and the weights have gone back, if any."""
        count = self._count(optimizer_state)
        if not any(saved == count and step < steps for (saved, _), step in self._steps.items()):
            return None
        step = self._steps.get((count, self._checksum()), steps)
        return step if step < steps else None

    def restore(self, step: int, now: MonitorState) -> tuple[MonitorState, list[Any]]:
        """Put the buffers back. Returns the state at that step, and the steps that it lacks.

        What has no snapshot starts anew there: the open window, and the full level's sums.
        """
        self._steps = OrderedDict((key, at) for key, at in self._steps.items() if at <= step)
        saved, buffers = self._latest, self._buffers
        if saved and saved.steps == step and saved.parameters == self._parameter_ids():
            if now.full:
                self._load_buffers(saved)
            if now.full or saved.state.window.first_step == now.window.first_step:
                return copy.deepcopy(saved.state), list(saved.waiting)
        else:
            self._latest = None
        buffers.by_position, buffers.unmoved = {}, set()
        state = MonitorState(now.full, now.window_length, step, now.seconds, OpenWindow(step + 1))
        state.last_window = self._latest and self._latest.state.last_window
        if now.non_finite and now.non_finite.step <= step:
            state.non_finite = now.non_finite
        return state, []

    def _load_buffers(self, saved: _Snapshot) -> None:
        buffers = self._buffers
        buffers.by_position = {at: buffers.by_position[at] for at in saved.positions}
        buffers.unmoved = set(saved.unmoved)
        if saved.buffers:
            saved.buffers.copy_to(self._tensors(saved.positions))

    def _tensors(self, positions: Sequence[int]) -> list[Tensor]:
        own = (self._buffers.by_position[position] for position in positions)
        return [local(x) for buffers in own for x in buffers.values() if local(x).numel()]

    def _parameter_ids(self) -> list[int]:
        return [id(info.parameter) for info in self._buffers.infos]

    def _count(self, optimizer_state: Mapping[Any, Any]) -> float:
        """That of the first parameter that has one."""
        states = (optimizer_state.get(info.parameter, {}) for info in self._buffers.infos)
        return float(next((own["step"] for own in states if own.get("step") is not None), 0))

    def _checksum(self) -> int:
        parameters = (info.parameter for info in self._buffers.infos)
        weights = (local(x).detach() for x in parameters if not (is_lazy(x) or x.is_meta))
        totals = [_total(layout.real_view(x)) for x in weights if layout.has_its_memory(x)]
        return hash(tuple(total.item() for total in totals))


def _total(weights: Tensor) -> Tensor:
    """Of the bits as integers where they can be read, as a sum of floats misses a small change."""
    if not (layout.is_plain(weights) and weights.dtype in KERNEL_DTYPES):
        return weights.float().sum().nan_to_num()
    bits = weights.view(_INTEGERS[weights.itemsize])
    return bits.sum(dtype=bits.dtype)
