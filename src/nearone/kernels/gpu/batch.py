"""The tables that the GPU kernels work through, and their launch."""

import subprocess
import warnings
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._triton import has_triton

from nearone.kernels.gpu.compile import OPTIONS, ROWS_A_BLOCK, compile_kernels
from nearone.kernels.gpu.transfers import Mirror, upload
from nearone.kernels.program import COEFFICIENT_COUNT, GRADIENT_SCALE, Floats, Task


@cache
def triton_works() -> bool:
    """Triton builds its driver with a C compiler, which torch's own optimizers do not need."""
    if not (torch.version.cuda and has_triton()):
        return False
    try:
        import_module("triton.runtime").driver.active.get_current_target()
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        message = f"nearone: stepping with slower torch operations, since Triton failed: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        return False
    return True


class GpuBatch:
    """Tasks on one card that share their schedule, their dtypes and their totals.

    It keeps addresses and no tensors. The caller makes sure that they still hold at each `run`.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        sizes: Sequence[int],
        gradients: NDArray[np.int64],
        settings: Floats,
        tensor_settings: Sequence[Mapping[int, Tensor]],
        device: torch.device,
    ) -> None:
        """For each group, `tensor_settings` overrides columns of `settings`."""
        programs = tuple(dict.fromkeys(task.program for task in tasks))
        self._advances = bool(tasks[0].counters)
        self._kernels = compile_kernels(programs, len(tasks[0].counters))
        tiles = -(-np.array(sizes) // self._kernels.tile)
        rows = [
            [programs.index(task.program), task.group, task.position, size, first_tile]
            + [tensor.data_ptr() for tensor in (*task.counters.values(), *task.vectors.values())]
            for task, size, first_tile in zip(tasks, sizes, np.cumsum(tiles) - tiles, strict=True)
        ]
        self._rows = upload(np.array(rows, np.int64), device)
        self._tile_rows = upload(np.arange(len(tasks), dtype=np.int32).repeat(tiles), device)
        self._total_count = len(programs[0].totals)
        doubles = self._rows.new_empty(0, dtype=torch.float64)
        self._tile_totals = doubles.new_empty(max(int(tiles.sum()) * self._total_count, 1))
        self.results = doubles.new_empty((len(tasks), COEFFICIENT_COUNT + self._total_count))

        self._counters = [task.counters for task in tasks]  # some are in no state
        self._addresses = gradients
        self._settings, self._tensor_settings = settings, tensor_settings
        self._changing = Mirror(len(tasks) + settings.size, device)
        self._gradients, card_settings = self._changing.card.split([len(tasks), settings.size])
        self._card_settings = card_settings.view(torch.float64).view(settings.shape)

    def run(self, scale: Tensor | None = None) -> Tensor:
        """Do each task whose entry in `gradients` is not 0. The next run overwrites the results.

        `scale` overrides each group's gradient scale. If it is NaN, no task is done.
        """
        count, kernels, changing = len(self._addresses), self._kernels, self._changing
        changing.host[:count] = self._addresses
        changing.host[count:] = self._settings.ravel().view(np.int64)
        with torch.cuda.device_of(self._rows):
            changing.send(self)
            if self._advances:
                self._override_settings(scale)
            arguments = self._rows, self._gradients, self._card_settings, self._tile_rows
            rest = self.results, self._tile_totals, count
            if self._advances:
                kernels.advance[(-(-count // ROWS_A_BLOCK),)](*arguments, *rest, **OPTIONS)
            kernels.apply[(len(self._tile_rows),)](*arguments, *rest, **OPTIONS)
            if self._total_count:
                kernels.add_up[(count,)](*arguments, *rest, **OPTIONS)
        return self.results

    def _override_settings(self, scale: Tensor | None) -> None:
        for group, tensors in enumerate(self._tensor_settings):
            for column, tensor in tensors.items():
                self._card_settings[group, column].copy_(tensor.detach())
                self._changing.spoil()
        if scale is not None:
            self._card_settings[:, GRADIENT_SCALE].copy_(scale)
            self._changing.spoil()
