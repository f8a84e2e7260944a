"""The native side of a step: prepare each task, share the elements among threads, add up totals.

It is compiled once, and finds each task's own functions and addresses in the tables of a `JOB`.
"""

import os
from functools import cache

import numpy as np

from nearone import torch_internals
from nearone.kernels.cpu import jit
from nearone.kernels.cpu.native import WORD, Function, Int, Struct, struct
from nearone.kernels.program import TASK

CHUNK = 8192
"""Elements a call. Totals are kept by chunk, so the number of threads does not change them."""
_LEAST_FOR_THREADS = 3 * CHUNK
_LEAST_TO_SPLIT = 4 * CHUNK  # as in torch's own operations
_SHARES = 4096  # the range that the threads divide

KERNEL = struct("prepare", "loop", "combine", "vector_count", "counter_count")
"""A compiled program. A task's `program` is the index of one."""
PROGRESS = struct("first_chunk", "coefficients", "small_before")
"""For each task: its first row of chunk totals, the address of this step's coefficients (0 if it
has no gradient), and how many elements the small tensors before it have."""
JOB = struct(
    *(
        "task_count",
        "concurrent_count",
        "first",
        "last",
        "tasks",
        "progress",
        "kernels",
        "addresses",
        "layouts",
    ),
    *("scalars", "scalar_count", "coefficients", "coefficient_count"),
    *("counters_before", "counters_after", "small_total", "worker"),
    *("chunk_totals", "total_count", "results", "reported_count", "idle_row"),
)
"""The first `concurrent_count` tasks run together, and the rest one by one. The threads work on
those from `first` to `last`."""

_may_use_threads = np.ones(1, np.int64)
_released_threads = False


def _before_fork() -> None:
    global _released_threads
    _released_threads = torch_internals.release_threads()


# A step starts OpenMP's threads on tensors so small that torch itself would not have.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_child=lambda: _may_use_threads.fill(_released_threads)
    )


def _chunk_count(task: Struct) -> Int:
    return (task.size + (CHUNK - 1)) // CHUNK


def _prepare(f: Function, job: Struct) -> Int:
    """Work out each task's coefficients and advance its counters. Returns the elements to step."""
    before, after = job.counters_before, job.counters_after
    elements, last_group, last_kernel, coefficients = (f.variable(x) for x in (0, -1, -1, 0))
    job.small_total = 0
    with f.range(job.first, job.last) as index:
        task, progress = Struct(TASK, job.tasks, index), Struct(PROGRESS, job.progress, index)
        kernel = Struct(KERNEL, job.kernels, task.program)
        addresses = job.addresses + WORD * task.addresses
        progress.coefficients = 0
        with f.if_(addresses[0] != 0):
            elements.set(elements + task.size)
            progress.small_before = job.small_total
            job.small_total += task.size * (task.size < _LEAST_TO_SPLIT)
            # Neighbours mostly share a group and a step count, and so their coefficients.
            differs = f.variable((task.group != last_group) | (task.program != last_kernel))
            counters = addresses + WORD * kernel.vector_count
            with f.range(0, kernel.counter_count) as counter:
                differs.set(differs | (before[counter] != counters[counter][0]))
                before[counter] = counters[counter][0]
            with f.if_(differs):
                coefficients.set(job.coefficients + WORD * index * job.coefficient_count)
                scalars = job.scalars + WORD * task.group * job.scalar_count
                f.call(kernel.prepare, scalars, before, after, coefficients)
                last_group.set(task.group)
                last_kernel.set(task.program)
            with f.range(0, kernel.counter_count) as counter:
                counters[counter][0] = after[counter]
            progress.coefficients = coefficients
    return elements


def _work(f: Function, begin: Int, end: Int, job_address: Int) -> None:
    """Do the shares from `begin` to `end`: that part of each large tensor, and of the small ones.

    The forward and backward passes split a large tensor likewise, so its parts stay in one cache.
    """
    job = Struct(JOB, job_address)
    with f.range(job.first, job.last) as index:
        task, progress = Struct(TASK, job.tasks, index), Struct(PROGRESS, job.progress, index)
        with f.if_(progress.coefficients != 0):
            chunks, is_large = _chunk_count(task), task.size >= _LEAST_TO_SPLIT
            # Steps of the golden ratio, so that the odd chunks do not all go to one thread.
            turn = index * 1565 % _SHARES
            place, small = progress.small_before * _SHARES, job.small_total
            is_mine = (begin * small <= place) & (place < end * small)
            first = f.where(is_large, (chunks * begin + turn) // _SHARES, 0)
            last = f.where(is_large, (chunks * end + turn) // _SHARES, chunks * is_mine)
            with f.range(first, last) as chunk:
                f.call(
                    Struct(KERNEL, job.kernels, task.program).loop,
                    job.addresses + WORD * task.addresses,
                    job.layouts + WORD * task.layout,
                    progress.coefficients,
                    task.position,
                    chunk * CHUNK,
                    f.minimum((chunk + 1) * CHUNK, task.size),
                    job.chunk_totals + WORD * (progress.first_chunk + chunk) * job.total_count,
                )


def _write_results(f: Function, job: Struct) -> None:
    width = job.reported_count + job.total_count
    with f.range(0, job.task_count) as index:
        task, progress = Struct(TASK, job.tasks, index), Struct(PROGRESS, job.progress, index)
        results, has_run = job.results + WORD * index * width, progress.coefficients != 0
        with f.range(0, f.where(has_run, job.reported_count, width)) as column:
            results[column] = f.where(has_run, progress.coefficients, job.idle_row)[column]
        with f.if_(has_run):
            f.call(
                Struct(KERNEL, job.kernels, task.program).combine,
                job.chunk_totals + WORD * progress.first_chunk * job.total_count,
                _chunk_count(task),
                results + WORD * job.reported_count,
            )


def _run(f: Function, job_address: Int) -> None:
    job = Struct(JOB, job_address)
    may_use_threads = f.variable(_may_use_threads.ctypes.data)[0]
    job.first = 0
    with f.range(job.concurrent_count, job.task_count + 1) as last:
        job.last = last
        elements = _prepare(f, job)
        grain = f.variable(_SHARES * _LEAST_FOR_THREADS) // (elements + 1) + 1
        grain = f.where(may_use_threads, grain, _SHARES)
        # The work goes on PyTorch's own threads, which a second pool would fight.
        parallel_for = torch_internals.c_function("torch_parallel_for")
        f.call(parallel_for, 0, _SHARES, grain, job.worker, job_address)
        job.first = last
    with f.if_(job.total_count != 0):
        _write_results(f, job)


@cache
def compile_driver() -> list[int]:
    """The addresses of the function that does a `JOB`, and of that job's `worker`."""
    return jit.compile_functions(_run, _work)
