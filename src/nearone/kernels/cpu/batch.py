"""Fill the tables that the native driver works through."""

import numpy as np

from nearone.kernels.cpu import driver
from nearone.kernels.cpu.compile import compile_program
from nearone.kernels.program import KernelError, TaskTables


class CpuBatch:
    """Tasks on CPU tensors, with results of one form, as a single native call: `function(job)`.

    The call is safe only while the addresses hold, so `engine/validator.py` makes it.
    """

    def __init__(self, tasks: TaskTables, serial_count: int) -> None:
        """The last `serial_count` tasks share memory, and are run one after another."""
        rows = tasks.rows.copy()
        kinds, rows["program"] = np.unique(
            2 * rows["program"] + (rows["layout"] >= 0), return_inverse=True
        )
        programs = [tasks.programs[kind // 2] for kind in kinds]
        try:
            self.function, worker = driver.compile_driver()
            kernels = [
                (
                    *compile_program(each, strided=kind % 2 == 1),
                    len(each.dtypes),
                    len(each.counters),
                )
                for each, kind in zip(programs, kinds.tolist(), strict=True)
            ]
        except Exception as error:
            raise KernelError("cpu", f"the CPU kernel did not compile: {error}") from error

        chunks = -(-rows["size"] // driver.CHUNK)
        progress = np.zeros(len(rows), driver.PROGRESS)
        progress["first_chunk"] = np.cumsum(chunks) - chunks
        first, counter_count = programs[0], max(len(each.counters) for each in programs)
        coefficient_count = max(len(each.hoisted.coefficients) for each in programs)
        self.positions = rows["position"]
        self.results = np.empty((len(rows), len(first.idle_row)))
        """A row for each task. Each run overwrites them."""
        self._arrays = {
            "tasks": rows,
            "progress": progress,
            "kernels": np.array(kernels, driver.KERNEL),
            "addresses": tasks.addresses,
            "layouts": tasks.layouts,
            "scalars": tasks.scalars,
            "coefficients": np.empty((len(rows), coefficient_count)),
            "counters_before": np.zeros(counter_count),
            "counters_after": np.zeros(counter_count),
            "chunk_totals": np.empty((chunks.sum(), len(first.terms))),
            "results": self.results,
            "idle_row": np.array(first.idle_row),
        }
        fields = {name: array.ctypes.data for name, array in self._arrays.items()} | {
            "task_count": len(rows),
            "concurrent_count": len(rows) - serial_count,
            "scalar_count": tasks.scalars.shape[1],
            "coefficient_count": coefficient_count,
            "total_count": len(first.terms),
            "reported_count": len(first.reported),
            "worker": worker,
        }
        self.job = np.array(
            tuple(fields.get(name, 0) for name in driver.JOB.names or ()), driver.JOB
        )
