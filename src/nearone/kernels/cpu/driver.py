"""The native side of a step: advance each tensor's schedule, share out the elements, add up.

It is compiled once, and finds each tensor's own functions and addresses in a table.
"""

from collections.abc import Callable

import numba
import numpy as np

from nearone.kernels.cpu.native import (
    call,
    compiled,
    external,
    floats_at,
    int64_record,
    ints_at,
    on_stack,
    reader,
)
from nearone.kernels.program import COEFFICIENT_COUNT

CHUNK = 8192
"""Elements a call. Totals are kept by chunk, so the number of threads does not change them."""
MAX_VECTORS, MAX_COUNTERS = 16, 3
REDUCTION_CODES = {"sum": 0, "max": 1, "min": 2}
_LEAST_FOR_THREADS = 3 * CHUNK
_LEAST_TO_SPLIT = 4 * CHUNK  # as in torch's own operations
_SHARES = 4096  # the range that the threads divide


ROW = np.dtype(
    [
        *int64_record("schedule", "settings", "loop", "position", "size", "first_chunk").descr,
        *int64_record("counter_count", "small_before").descr,
        ("counters", np.int64, MAX_COUNTERS),
        ("gradient", np.int64),
        ("vectors", np.int64, MAX_VECTORS),
    ]
)
JOB = int64_record(
    *("rows", "row_count", "gradients", "results", "idle_row", "width", "chunk_totals"),
    *("reductions", "worker", "counters_before", "counters_after", "small_total"),
)
# Arrays inside a record are reached by address, which compiles faster.
_COUNTERS_OFFSET, _VECTORS_OFFSET = (dict(ROW.fields or {})[x][1] for x in ("counters", "gradient"))
_ROW_BYTES = ROW.itemsize
_row_at, _job_at = reader(ROW), reader(JOB)
# The work goes on PyTorch's own threads, which a second pool would fight.
_parallel_for = external("torch_parallel_for", 5, numba.int32)


def _work(begin: int, end: int, job_address: int) -> None:
    """Do the shares from `begin` to `end`: that part of each large tensor, and of the small ones.

    The forward and backward passes split a large tensor likewise, so its parts stay in one cache.
    """
    job = _job_at(job_address)
    for index in range(job.row_count):
        row_address = job.rows + index * _ROW_BYTES
        row = _row_at(row_address)
        if row.gradient == 0:
            continue
        first, last = 0, (row.size + CHUNK - 1) // CHUNK
        if row.size >= _LEAST_TO_SPLIT:
            turn = index * 1565 % _SHARES  # so that the odd chunks do not all go to one thread
            first, last = (last * begin + turn) // _SHARES, (last * end + turn) // _SHARES
        elif not begin <= row.small_before * _SHARES // job.small_total < end:
            continue
        coefficients = job.results + 8 * index * job.width
        for chunk in range(first, last):
            start = chunk * CHUNK
            stop = start + CHUNK if start + CHUNK < row.size else row.size
            totals = job.chunk_totals + 8 * (row.first_chunk + chunk) * (
                job.width - COEFFICIENT_COUNT
            )
            vectors = row_address + _VECTORS_OFFSET
            call(row.loop, (on_stack((vectors, coefficients, row.position, start, stop, totals)),))


def _launch(job_address: int) -> None:
    job = _job_at(job_address)
    before, after = floats_at(job.counters_before), floats_at(job.counters_after)
    elements = previous = previous_settings = job.small_total = 0
    for index in range(job.row_count):
        row_address = job.rows + index * _ROW_BYTES
        row = _row_at(row_address)
        row.gradient = ints_at(job.gradients)[index]
        if row.gradient != 0:
            elements += row.size
            row.small_before = job.small_total
            job.small_total += row.size * (row.size < _LEAST_TO_SPLIT)
            counters = ints_at(row_address + _COUNTERS_OFFSET)
            coefficients = job.results + 8 * index * job.width
            # Neighbours mostly share a group and a step count, and so their coefficients.
            same = row.settings == previous_settings
            for counter in range(row.counter_count):
                value = floats_at(counters[counter])[0]
                same &= before[counter] == value
                before[counter] = value
            if same:
                for column in range(COEFFICIENT_COUNT):
                    floats_at(coefficients)[column] = floats_at(previous)[column]
            else:
                rows = row.settings, job.counters_before, job.counters_after, coefficients
                call(row.schedule, (on_stack(rows),))
            for counter in range(row.counter_count):
                floats_at(counters[counter])[0] = after[counter]
            previous, previous_settings = coefficients, row.settings
    grain = _SHARES * _LEAST_FOR_THREADS // (elements + 1) + 1
    _parallel_for(0, _SHARES, grain, job.worker, job_address)


def _add_up(job_address: int) -> None:
    job = _job_at(job_address)
    idle, chunk_totals = floats_at(job.idle_row), floats_at(job.chunk_totals)
    count = job.width - COEFFICIENT_COUNT
    for index in range(job.row_count):
        row = _row_at(job.rows + index * _ROW_BYTES)
        results = floats_at(job.results + 8 * index * job.width)
        if row.gradient == 0:
            for column in range(job.width):
                results[column] = idle[column]
            continue
        for column in range(count):
            reduction, total = (
                ints_at(job.reductions)[column],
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


def worker() -> int:
    """The address for the `JOB` field of that name."""
    return int(compiled(_work).address)
