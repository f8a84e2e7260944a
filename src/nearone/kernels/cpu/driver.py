"""The native side of a step: advance each tensor's schedule, share out the elements, add up.

It is compiled once, and finds each tensor's own functions and addresses in a table.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from nearone.kernels.cpu.native import at, call, compiled, on_stack, torch_function
from nearone.kernels.program import COEFFICIENT_COUNT

CHUNK = 8192
"""Elements a call. Totals are kept by chunk, so the number of threads does not change them."""
MAX_VECTORS, MAX_COUNTERS = 16, 3
REDUCTION_CODES = {"sum": 0, "max": 1, "min": 2}
_LEAST_FOR_THREADS = 3 * CHUNK


def _int64_fields(*names: str) -> list[tuple[str, Any]]:
    return [(name, np.int64) for name in names]


ROW = np.dtype(
    [
        *_int64_fields("schedule", "settings", "loop", "position", "size", "first_chunk"),
        *_int64_fields("counter_count", "end"),  # `end` counts the active elements up to here
        ("counters", np.int64, MAX_COUNTERS),
        ("gradient", np.int64),
        ("vectors", np.int64, MAX_VECTORS),
    ]
)
JOB = np.dtype(
    _int64_fields("rows", "row_count", "gradients", "results", "idle_row", "width")
    + _int64_fields("chunk_totals", "reductions", "parallel_for", "worker")
    + _int64_fields("counters_before", "counters_after")
)
# Arrays inside a record are reached by address, which compiles faster.
_COUNTERS_OFFSET, _VECTORS_OFFSET = (dict(ROW.fields or {})[x][1] for x in ("counters", "gradient"))
_ROW_BYTES = ROW.itemsize
_ROW_TYPE, _JOB_TYPE = numba.from_dtype(ROW), numba.from_dtype(JOB)


def _work(begin: int, end: int, job_address: int) -> None:
    """Run the chunks that start between two counts of active elements."""
    job = at(job_address, _JOB_TYPE)
    row_begin = 0
    for index in range(job.row_count):
        row = at(job.rows + index * _ROW_BYTES, _ROW_TYPE)
        start = 0 if row_begin >= begin else (begin - row_begin + CHUNK - 1) // CHUNK * CHUNK
        while row_begin + start < row.end and row_begin + start < end:
            stop = start + CHUNK if start + CHUNK < row.size else row.size
            vectors = job.rows + index * _ROW_BYTES + _VECTORS_OFFSET
            coefficients = job.results + 8 * index * job.width
            chunk = row.first_chunk + start // CHUNK
            totals = job.chunk_totals + 8 * chunk * (job.width - COEFFICIENT_COUNT)
            call(row.loop, (on_stack((vectors, coefficients, row.position, start, stop, totals)),))
            start += CHUNK
        row_begin = row.end


def _launch(job_address: int) -> None:
    job = at(job_address, _JOB_TYPE)
    before, after = at(job.counters_before, numba.float64), at(job.counters_after, numba.float64)
    elements = previous = previous_settings = 0
    for index in range(job.row_count):
        row_address = job.rows + index * _ROW_BYTES
        row = at(row_address, _ROW_TYPE)
        row.gradient = at(job.gradients, numba.int64)[index]
        if row.gradient != 0:
            elements += row.size
            counters = at(row_address + _COUNTERS_OFFSET, numba.int64)
            coefficients = job.results + 8 * index * job.width
            # Neighbours mostly share a group and a step count, and so their coefficients.
            same = row.settings == previous_settings
            for counter in range(row.counter_count):
                value = at(counters[counter], numba.float64)[0]
                same &= before[counter] == value
                before[counter] = value
            if same:
                for column in range(COEFFICIENT_COUNT):
                    at(coefficients, numba.float64)[column] = at(previous, numba.float64)[column]
            else:
                rows = row.settings, job.counters_before, job.counters_after, coefficients
                call(row.schedule, (on_stack(rows),))
            for counter in range(row.counter_count):
                at(counters[counter], numba.float64)[0] = after[counter]
            previous, previous_settings = coefficients, row.settings
        row.end = elements
    call(job.parallel_for, (0, elements, _LEAST_FOR_THREADS, job.worker, job_address))


def _add_up(job_address: int) -> None:
    job = at(job_address, _JOB_TYPE)
    idle, chunk_totals = at(job.idle_row, numba.float64), at(job.chunk_totals, numba.float64)
    count = job.width - COEFFICIENT_COUNT
    for index in range(job.row_count):
        row = at(job.rows + index * _ROW_BYTES, _ROW_TYPE)
        results = at(job.results + 8 * index * job.width, numba.float64)
        if row.gradient == 0:
            for column in range(job.width):
                results[column] = idle[column]
            continue
        for column in range(count):
            reduction, total = (
                at(job.reductions, numba.int64)[column],
                idle[COEFFICIENT_COUNT + column],
            )
            for chunk in range(row.first_chunk, row.first_chunk + (row.size + CHUNK - 1) // CHUNK):
                term = chunk_totals[chunk * count + column]
                if reduction == 0:
                    total += term
                elif term > total if reduction == 1 else term < total:
                    total = term
            results[COEFFICIENT_COUNT + column] = total


def entry_points(*, with_totals: bool) -> list[Callable[[int], None]]:
    """The functions that, called in turn with the address of a `JOB`, do it."""
    return [compiled(stage).ctypes for stage in ([_launch, _add_up] if with_totals else [_launch])]


def thread_functions() -> dict[str, int]:
    """The `JOB` fields that put the work on PyTorch's threads, which a second pool would fight."""
    return {"parallel_for": torch_function("torch_parallel_for"), "worker": compiled(_work).address}
