"""The tables that the GPU kernels work through, and their launch."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from nearone.kernels.gpu.compile import OPTIONS, TASK_FIELDS, TASKS_A_BLOCK, compile_kernels
from nearone.kernels.gpu.transfers import Mirror, upload
from nearone.kernels.program import SCALE_COLUMN, KernelError, TaskTables


def is_triton_device(device: torch.device) -> bool:
    """Whether this back end is meant for it. Triton may still fail there, with `KernelError`."""
    return device.type == "cuda" and _has_triton()


@cache
def _has_triton() -> bool:
    return bool(torch.version.cuda and find_spec("triton"))


@contextmanager
def _as_kernel_error() -> Iterator[None]:
    """Triton's failures have many types: a missing libcuda is an AssertionError."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise KernelError("gpu", f"Triton failed with {error!r:.300}") from error


class GpuBatch:
    """Dense tasks on one GPU, whose programs `compile_kernels` can take together.

    It keeps addresses and no tensors. The caller makes sure that they still hold at each `run`.
    """

    def __init__(self, tasks: TaskTables, device: torch.device) -> None:
        rows, self._tasks = tasks.rows, tasks
        used, programs = np.unique(rows["program"], return_inverse=True)
        self.programs = tuple(tasks.programs[index] for index in used)
        self.positions, self.device = rows["position"], device
        with _as_kernel_error():
            self.kernels = compile_kernels(self.programs)
        tiles = np.maximum(-(-rows["size"] // self.kernels.tile), 1)  # one stores the counters
        columns = {name: rows[name] for name in ("position", "size", "addresses")} | {
            "program": programs,
            "scalars": rows["group"] * tasks.scalars.shape[1],
            "first_tile": np.cumsum(tiles) - tiles,
        }
        table = upload(np.stack([columns[name] for name in TASK_FIELDS], axis=1), device)
        tile_tasks = upload(np.arange(len(rows), dtype=np.int32).repeat(tiles), device)
        self._tile_count = len(tile_tasks)

        self._mirror = Mirror(len(tasks.addresses) + tasks.scalars.size, device)
        addresses, scalars = self._mirror.on_device.split(
            [len(tasks.addresses), tasks.scalars.size]
        )
        self._scalars = scalars.view(torch.float64).view(tasks.scalars.shape)
        new, first = self._scalars.new_zeros, self.programs[0]
        self.results: Tensor = new((len(rows), len(first.idle_row)))
        """A row for each task. Each run overwrites them."""
        self._arguments = (
            *(table, addresses, self._scalars, tile_tasks),
            new((len(rows), self.kernels.coefficient_width)),
            new(max(self._tile_count * len(first.terms), 1)),
            *(self.results, len(rows)),
        )

    def run(
        self, tensor_scalars: Sequence[Mapping[int, Tensor]] = (), scale: Tensor | None = None
    ) -> None:
        """Do each task that has a gradient, or raise `KernelError` and change nothing.

        For each group, `tensor_scalars` overrides columns of its scalars. `scale` overrides every
        group's gradient scale; if it is NaN, no task is done.
        """
        tasks, mirror = self._tasks, self._mirror
        np.concatenate([tasks.addresses, tasks.scalars.ravel().view(np.int64)], out=mirror.host)
        with torch.cuda.device_of(self.results):
            mirror.send(self)
            for group, tensors in enumerate(tensor_scalars):
                for column, tensor in tensors.items():
                    self._scalars[group, column].copy_(tensor.detach())
                    mirror.mark_overwritten()
            if scale is not None:
                self._scalars[:, SCALE_COLUMN].copy_(scale)
                mirror.mark_overwritten()
            if self.programs[0].counters:
                self._launch("prepare", -(-len(self.positions) // TASKS_A_BLOCK))
            self._launch("apply", self._tile_count)

    def combine(self) -> Tensor:
        """The results of the last `run`."""
        if self.programs[0].terms:
            with torch.cuda.device_of(self.results):
                self._launch("combine", len(self.positions))
        return self.results

    def _launch(self, name: str, blocks: int) -> None:
        with _as_kernel_error():
            getattr(self.kernels, name)[(blocks,)](*self._arguments, **OPTIONS)
