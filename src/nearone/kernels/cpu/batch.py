"""The table of addresses that the native driver works through."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nearone.kernels.cpu import driver
from nearone.kernels.cpu.compile import compile_loop, compile_schedule
from nearone.kernels.program import Task, idle_row


class CpuBatch:
    """Tasks on dense CPU tensors, with the same totals, run in one call.

    It keeps addresses and no tensors. The caller makes sure that they still hold at each `run`.
    """

    def __init__(
        self,
        tasks: Sequence[Task],
        sizes: Sequence[int],
        gradients: NDArray[np.int64],
        settings: NDArray[np.float64],
    ) -> None:
        totals = tasks[0].program.totals
        chunks = -(-np.array(sizes) // driver.CHUNK)
        rows = np.zeros(len(tasks), driver.ROW)
        rows["size"], rows["first_chunk"] = sizes, np.cumsum(chunks) - chunks
        rows["position"] = [task.position for task in tasks]
        rows["settings"] = [settings[task.group].ctypes.data for task in tasks]
        rows["schedule"] = [compile_schedule(task.program.schedule).address for task in tasks]
        rows["loop"] = [compile_loop(task.program).address for task in tasks]
        rows["counter_count"] = [len(task.counters) for task in tasks]
        for task, vectors, counters in zip(tasks, rows["vectors"], rows["counters"], strict=True):
            vectors[1 : 1 + len(task.vectors)] = [v.data_ptr() for v in task.vectors.values()]
            counters[: len(task.counters)] = [c.data_ptr() for c in task.counters.values()]

        idle = np.array(idle_row(totals))
        self.results = np.tile(idle, (len(tasks), 1))
        self._arrays = {
            "rows": rows,
            "gradients": gradients,
            "results": self.results,
            "idle_row": idle,
            "chunk_totals": np.zeros((chunks.sum(), len(totals))),
            "reductions": np.array([driver.REDUCTION_CODES[r] for r in totals.values()], np.int64),
        }
        fields = {name: array.ctypes.data for name, array in self._arrays.items()}
        fields |= {"row_count": len(tasks), "width": len(idle), **driver.thread_functions()}
        self._job = np.zeros(1, driver.JOB)
        for name, value in fields.items():
            self._job[name] = value
        self._job_address = self._job.ctypes.data
        self._kept = settings, [task.counters for task in tasks]  # some counters are in no state
        self._stages = driver.entry_points(with_totals=bool(totals))

    def run(self) -> NDArray[np.float64]:
        """Do each task whose entry in `gradients` is not 0. The next run overwrites the results."""
        for stage in self._stages:
            stage(self._job_address)
        return self.results
