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
        ("vectors", np.int64, MAX_VECTORS),
    ]
)
JOB = np.dtype(
    [
        *_int64_fields("rows", "row_count", "gradients", "results", "idle_row", "width"),
        *_int64_fields("chunk_totals", "reductions", "parallel_for", "worker"),
        ("before", np.float64, MAX_COUNTERS),
        ("after", np.float64, MAX_COUNTERS),
    ]
)
_VECTORS_OFFSET, _BEFORE_OFFSET, _AFTER_OFFSET = (
    dict(record.fields or {})[name][1]
    for record, name in ((ROW, "vectors"), (JOB, "before"), (JOB, "after"))
)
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
    results = at(job.results, numba.float64)
    elements = previous = previous_settings = 0
    for index in range(job.row_count):
        row = at(job.rows + index * _ROW_BYTES, _ROW_TYPE)
        for column in range(job.width):
            results[index * job.width + column] = at(job.idle_row, numba.float64)[column]
        row.vectors[0] = at(job.gradients, numba.int64)[index]
        if row.vectors[0] != 0:
            elements += row.size
            # Neighbours mostly share a group and a step count, and so their coefficients.
            same = row.settings == previous_settings
            for counter in range(row.counter_count):
                value = at(row.counters[counter], numba.float64)[0]
                same &= job.before[counter] == value
                job.before[counter] = value
            if same:
                for column in range(COEFFICIENT_COUNT):
                    results[index * job.width + column] = results[previous * job.width + column]
            else:
                before, after = job_address + _BEFORE_OFFSET, job_address + _AFTER_OFFSET
                coefficients = job.results + 8 * index * job.width
                call(row.schedule, (on_stack((row.settings, before, after, coefficients)),))
            for counter in range(row.counter_count):
                at(row.counters[counter], numba.float64)[0] = job.after[counter]
            previous, previous_settings = index, row.settings
        row.end = elements
    call(job.parallel_for, (0, elements, _LEAST_FOR_THREADS, job.worker, job_address))


def _add_up(job_address: int) -> None:
    job = at(job_address, _JOB_TYPE)
    results, chunk_totals = at(job.results, numba.float64), at(job.chunk_totals, numba.float64)
    count = job.width - COEFFICIENT_COUNT
    for index in range(job.row_count):
        row = at(job.rows + index * _ROW_BYTES, _ROW_TYPE)
        chunks = (row.size + CHUNK - 1) // CHUNK if row.vectors[0] != 0 else 0
        for column in range(count):
            reduction = at(job.reductions, numba.int64)[column]
            place = index * job.width + COEFFICIENT_COUNT + column
            total = results[place]
            for chunk in range(row.first_chunk, row.first_chunk + chunks):
                term = chunk_totals[chunk * count + column]
                if reduction == 0:
                    total += term
                elif term > total if reduction == 1 else term < total:
                    total = term
            results[place] = total


def entry_points(*, with_totals: bool) -> list[Callable[[int], None]]:
    """The functions that, called in turn with the address of a `JOB`, do it."""
    return [compiled(stage).ctypes for stage in ([_launch, _add_up] if with_totals else [_launch])]


def thread_functions() -> dict[str, int]:
    """The `JOB` fields that put the work on PyTorch's threads, which a second pool would fight."""
    return {"parallel_for": torch_function("torch_parallel_for"), "worker": compiled(_work).address}
