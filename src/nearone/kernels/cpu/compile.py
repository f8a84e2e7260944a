"""Compile a schedule, or a program's loop, to a native function.

Nothing is cached on disk: a function compiles in about a tenth of a second.
"""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from nearone.kernels.cpu.lanes import Lanes
from nearone.kernels.cpu.native import CACHE_LINE, INT32, INT64, compiled
from nearone.kernels.program import EMPTY_TOTAL, Program, working_dtype
from nearone.kernels.trace import replay, trace_program, trace_schedule
from nearone.schedules import Schedule

_FLUSH_SUBNORMALS = 0x8040  # the FTZ and DAZ bits of x86's MXCSR register
# The hardware's own prefetching stops at each page's end. Further ahead was measured to be slower.
_PREFETCH_BYTES = 384


def _native(emit: Callable[..., None]) -> Any:
    """A C function of one address: that of the int64 arguments of `emit`, after its builder."""

    @intrinsic  # type: ignore[untyped-decorator]
    def body(_: Any, address: Any) -> Any:
        def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
            count = emit.__code__.co_argcount - 1
            emit(builder, *(_read_int(builder, arguments[0], index) for index in range(count)))

        return numba.void(numba.int64), generate

    return compiled(lambda address: body(address))


def _read_int(builder: Any, address: Any, index: int) -> Any:
    return builder.load(builder.gep(builder.inttoptr(address, INT64.as_pointer()), [INT64(index)]))


@cache
def compile_schedule(schedule: Schedule) -> Any:
    """`(settings, counters before, counters after, coefficients)`: addresses of float64 rows."""
    trace = trace_schedule(schedule)

    def emit(builder: Any, settings: Any, before: Any, after: Any, coefficients: Any) -> None:
        scalar = Lanes(builder, torch.float64, 1)
        emitters = scalar.emitters() | {
            "setting": lambda leaf: scalar.load(settings, torch.float64, INT64(leaf.label)),
            "counter": lambda leaf: scalar.load(before, torch.float64, INT64(leaf.label)),
        }
        results = iter(replay(trace.coefficients + trace.counters, emitters))
        for row, values in (coefficients, trace.coefficients), (after, trace.counters):
            for index in range(len(values)):
                scalar.store(next(results), row, torch.float64, INT64(index))

    return _native(emit)


@cache
def compile_loop(program: Program) -> Any:
    """`(vectors, coefficients, position, start, stop, totals)`, for the elements start to stop.

    `vectors` is the address of a row of addresses. The other two rows are float64.
    """
    trace = trace_program(program)
    dtypes = [dtype for _, dtype in program.dtypes]
    working = working_dtype(program.dtypes)
    reductions = list(program.totals.values())
    width = _width(program)

    def emit(
        builder: Any,
        vectors: Any,
        coefficients: Any,
        position: Any,
        start: Any,
        stop: Any,
        out: Any,
    ) -> None:
        addresses = [_read_int(builder, vectors, index) for index in range(len(dtypes))]
        scalar = Lanes(builder, working, 1)
        first_block = builder.block

        def coefficient(lanes: Lanes, index: int) -> Any:
            # Read before the loops: LLVM cannot tell that their stores leave this row alone.
            with builder.goto_block(first_block):
                return lanes.spread(scalar.load(coefficients, torch.float64, INT64(index)))

        def loop(lanes: Lanes, first: Any, last: Any, totals: list[Any]) -> list[Any]:
            slots = [cgutils.alloca_once_value(builder, total) for total in totals]
            with cgutils.for_range_slice(builder, first, last, INT64(lanes.count)) as (index, _):
                emitters = lanes.emitters() | {
                    "vector": lambda x: lanes.load(addresses[x.label], dtypes[x.label], index),
                    "coefficient": lambda x: coefficient(lanes, x.label),
                    "total": lambda x: builder.load(slots[x.label]),
                    "tensor": lambda _: lanes.spread(builder.trunc(position, INT32)),
                    "element": lambda _: lanes.positions(index),
                }
                for address, dtype in zip(addresses, dtypes, strict=True):
                    for line in range(0, lanes.count * dtype.itemsize, CACHE_LINE):
                        if lanes.count > 1:
                            ahead = INT64((_PREFETCH_BYTES + line) // dtype.itemsize)
                            lanes.prefetch(address, dtype, builder.add(index, ahead))
                results = iter(replay([*trace.stores.values(), *trace.totals], emitters))
                for vector in trace.stores:
                    lanes.store(next(results), addresses[vector], dtypes[vector], index)
                for slot in slots:
                    builder.store(next(results), slot)
            return [builder.load(slot) for slot in slots]

        with _subnormals_flushed(builder):
            wide = Lanes(builder, working, width)
            tail = builder.sub(stop, builder.urem(builder.sub(stop, start), INT64(width)))
            totals = loop(wide, start, tail, [wide.constant(EMPTY_TOTAL[r]) for r in reductions])
            totals = [_across(scalar, r, x) for r, x in zip(reductions, totals, strict=True)]
            for index, total in enumerate(loop(scalar, tail, stop, totals)):
                scalar.store(total, out, torch.float64, INT64(index))

    return _native(emit)


def _width(program: Program) -> int:
    """Elements an iteration: one register's worth, unless more were measured to be faster."""
    register_bytes = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 32
    packs = any(dtype.itemsize == 2 for _, dtype in program.dtypes)
    # Packing to 16 bits is quicker by pairs, and a lone sum would wait on its own last addition.
    registers = 4 if len(program.totals) == 1 or (packs and not program.totals) else 1
    return registers * register_bytes // working_dtype(program.dtypes).itemsize


def _across(scalar: Lanes, reduction: str, lanes: Any) -> Any:
    """Reduce a vector's lanes pairwise."""
    parts = [scalar.builder.extract_element(lanes, INT32(i)) for i in range(lanes.type.count)]
    while len(parts) > 1:
        half = len(parts) // 2
        parts = [scalar.combine(reduction, parts[i], parts[half + i]) for i in range(half)]
    return parts[0]


@contextmanager
def _subnormals_flushed(builder: Any) -> Iterator[None]:
    """Moments decay through the subnormals, which x86 handles up to 100 times more slowly."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        yield
        return
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])

    def call(name: str, slot: Any) -> None:
        function = cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.sse.{name}")
        builder.call(function, [builder.bitcast(slot, cgutils.voidptr_t)])

    callers_mode = cgutils.alloca_once(builder, INT32)
    call("stmxcsr", callers_mode)
    flushing = builder.or_(builder.load(callers_mode), INT32(_FLUSH_SUBNORMALS))
    call("ldmxcsr", cgutils.alloca_once_value(builder, flushing))
    yield
    call("ldmxcsr", callers_mode)
