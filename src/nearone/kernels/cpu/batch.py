"""The table of addresses that the native driver works through."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nearone.kernels.cpu import driver
from nearone.kernels.cpu.compile import compile_loop, compile_schedule
from nearone.kernels.program import Floats, Task, idle_row


class CpuBatch:
    """Tasks on dense CPU tensors, with the same totals, run in one call.

    It keeps addresses and no tensors. The caller makes sure that they still hold at each `run`.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        sizes: Sequence[int],
        gradients: NDArray[np.int64],
        settings: Floats,
    ) -> None:
        totals = tasks[0].program.totals
        chunks = -(-np.array(sizes) // driver.CHUNK)
        rows = np.zeros(len(tasks), driver.ROW)
        rows["size"], rows["first_chunk"] = sizes, np.cumsum(chunks) - chunks
        rows["position"] = [task.position for task in tasks]
        rows["settings"] = settings.ctypes.data + settings.strides[0] * np.array(
            [t.group for t in tasks]
        )
        rows["schedule"] = [compile_schedule(task.program.schedule).address for task in tasks]
        rows["loop"] = [compile_loop(task.program).address for task in tasks]
        rows["counter_count"] = [len(task.counters) for task in tasks]
        self._item_sizes = np.zeros((len(tasks), driver.MAX_VECTORS), np.int64)
        columns = rows["vectors"], self._item_sizes, rows["counters"]
        for task, vectors, item_sizes, counters in zip(tasks, *columns, strict=True):
            item_sizes[: len(task.vectors)] = [
                dtype.itemsize for _, dtype in task.program.dtypes[1:]
            ]
            vectors[: len(task.vectors)] = [v.data_ptr() for v in task.vectors.values()]
            counters[: len(task.counters)] = [c.data_ptr() for c in task.counters.values()]

        idle = np.array(idle_row(totals))
        self.results = np.tile(idle, (len(tasks), 1))
        self._arrays = {
            "rows": rows,
            "gradients": gradients,
            "results": self.results,
            "idle_row": idle,
            "counters_before": np.zeros(driver.MAX_COUNTERS),
            "counters_after": np.zeros(driver.MAX_COUNTERS),
            "chunk_totals": np.zeros((chunks.sum(), len(totals))),
            "reductions": np.array([driver.REDUCTION_CODES[r] for r in totals.values()], np.int64),
        }
        fields = {name: array.ctypes.data for name, array in self._arrays.items()}
        fields |= {"row_count": len(tasks), "width": len(idle), "worker": driver.worker()}
        self._job = np.zeros(1, driver.JOB)
        for name, value in fields.items():
            self._job[name] = value
        self._job_address = self._job.ctypes.data
        self._kept = settings, [task.counters for task in tasks]  # some counters are in no state
        self._stages = driver.entry_points(with_totals=bool(totals))

    def move_first_vectors(self, addresses: NDArray[np.int64]) -> bool:
        """Give each task's first vector a new address. False if any two vectors would then meet."""
        rows = self._arrays["rows"]
        rows["vectors"][:, 0] = addresses
        used = self._item_sizes > 0
        starts, lengths = (
            rows["vectors"][used],
            (rows["size"][:, None] * self._item_sizes)[used],
        )
        order = starts.argsort()
        return bool((np.diff(starts[order]) >= lengths[order][:-1]).all())

    def run(self) -> Floats:
        """Do each task whose entry in `gradients` is not 0. The next run overwrites the results."""
        for stage in self._stages:
            stage(self._job_address)
        return self.results
