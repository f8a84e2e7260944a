"""Compile a program to the three native functions that the driver calls for a parameter."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from llvmlite import ir

from nearone.kernels.cpu import jit
from nearone.kernels.cpu.native import CACHE_LINE, INT32, POINTER, WORD, Function, Int
from nearone.kernels.cpu.simd import Simd
from nearone.kernels.program import Program, replay
from nearone.kernels.reductions import Reduction
from nearone.rules.xp import Value

_FLUSH_SUBNORMALS = 0x8040  # the FTZ and DAZ bits of x86's MXCSR register
# The hardware's own prefetching stops at each page's end. Further ahead was measured to be slower.
_PREFETCH_BYTES = 384
_PACKED_PREFETCH_BYTES = 2048  # a long loop body keeps fewer loads of its own in flight
_STRIDED_WIDTH = 8


@cache
def compile_program(program: Program, *, strided: bool) -> list[int]:
    """The addresses of `prepare`, `loop` and `combine`. Their rows of numbers are float64."""
    coefficient_values = program.hoisted.coefficients

    def prepare(f: Function, scalars: Int, before: Int, after: Int, coefficients: Int) -> None:
        """From a group's scalars and a task's counters, to its coefficients and new counters."""
        scalar = Simd(f, torch.float64)
        emitters = scalar.emitters() | {
            "scalar": lambda leaf: scalar.load(scalars + WORD * leaf.label, torch.float64),
            "counter": lambda leaf: scalar.load(before + WORD * leaf.label, torch.float64),
        }
        results = iter(replay([*coefficient_values, *program.counters], emitters))
        for row, values in (coefficients, coefficient_values), (after, program.counters):
            for index in range(len(values)):
                scalar.store(next(results), row + WORD * index, torch.float64)

    def loop(
        f: Function,
        addresses: Int,
        layout: Int,
        coefficients: Int,
        position: Int,
        start: Int,
        stop: Int,
        totals: Int,
    ) -> None:
        """Step the elements from `start` to `stop`, and store each term's total over them."""
        with nullcontext() if program.keeps_subnormals else _subnormals_flushed(f):
            body = _Loop(f, program, coefficients, position, strided=strided)
            vectors = [addresses[index] for index in range(len(program.dtypes))]
            if strided:
                _each_row(f, program, vectors, layout, start, stop, body.emit)
            else:
                sizes = (dtype.itemsize for dtype in program.dtypes)
                firsts = [vector + start * n for vector, n in zip(vectors, sizes, strict=True)]
                body.emit(firsts, None, start, stop - start)
            body.store_totals(totals)

    def combine(f: Function, totals: Int, count: Int, results: Int) -> None:
        """Reduce `count` rows of totals to one."""
        scalar, reductions = Simd(f, torch.float64), program.reductions
        places = [f.allocate(scalar.constant(reduction.identity)) for reduction in reductions]
        with f.range(0, count) as row:
            for column, (reduction, place) in enumerate(zip(reductions, places, strict=True)):
                total = scalar.load(totals + WORD * (row * len(places) + column), torch.float64)
                f.builder.store(scalar.combine(reduction, total, f.builder.load(place)), place)
        for column, place in enumerate(places):
            scalar.store(f.builder.load(place), results + WORD * column, torch.float64)

    return jit.compile_functions(prepare, loop, combine)


class _Loop:
    """A program's elementwise part: full SIMD vectors, and then the rest one element at a time."""

    def __init__(
        self, f: Function, program: Program, coefficients: Int, position: Int, *, strided: bool
    ) -> None:
        self._f, self._program = f, program
        self._wide = Simd(f, program.working_dtype, _STRIDED_WIDTH if strided else _width(program))
        self._scalar = Simd(f, program.working_dtype)
        # Read before the loops: LLVM cannot tell that their stores leave this row alone.
        self._coefficients = [
            self._scalar.load(coefficients + WORD * index, torch.float64)
            for index in range(len(program.hoisted.coefficients))
        ]
        self._position = f.builder.trunc(position.ir, INT32)
        self._totals = {
            simd: [f.allocate(simd.constant(each.identity)) for each in program.reductions]
            for simd in (self._wide, self._scalar)
        }

    def emit(
        self, firsts: Sequence[Int], strides: Sequence[Int] | None, element: Int, count: Int
    ) -> None:
        """Step `count` elements, the first of which has these addresses and the index `element`."""
        f, dtypes = self._f, self._program.dtypes
        steps: Sequence[Int | int] = strides or [dtype.itemsize for dtype in dtypes]
        ahead = _PACKED_PREFETCH_BYTES if torch.int16 in dtypes else _PREFETCH_BYTES
        tail = count - count % self._wide.width
        for simd, start, stop in (self._wide, 0, tail), (self._scalar, tail, count):
            with f.range(start, stop, simd.width) as i:
                addresses = [first + i * step for first, step in zip(firsts, steps, strict=True)]
                if simd is self._wide and not strides:
                    for address, dtype in zip(addresses, dtypes, strict=True):
                        for line in range(0, simd.width * dtype.itemsize, CACHE_LINE):
                            f.prefetch(address + (ahead + line))
                self._iteration(simd, addresses, strides or [None] * len(dtypes), element + i)

    def _iteration(
        self, simd: Simd, addresses: Sequence[Int], strides: Sequence[Int | None], element: Int
    ) -> None:
        program, builder = self._program, self._f.builder
        places = list(zip(addresses, program.dtypes, strides, strict=True))
        emitters = simd.emitters() | {
            "vector": lambda leaf: simd.load(*places[leaf.label]),
            "coefficient": lambda leaf: simd.splat(self._coefficients[leaf.label]),
            "position": lambda _: simd.splat(self._position),
            "element": lambda _: simd.indices(element),
            "total": lambda leaf: builder.load(leaf.label),
        }
        if program.keeps_subnormals:
            emitters["sqrt"] = simd.sqrt_of_subnormals
        _, stores, terms = program.hoisted
        running = zip(program.reductions, terms, self._totals[simd], strict=True)
        totals = [r.combine(term, Value("total", "float", label=x)) for r, term, x in running]
        results = iter(replay([*stores.values(), *totals], emitters))
        for vector in stores:
            simd.store(next(results), *places[vector])
        for place in self._totals[simd]:
            builder.store(next(results), place)

    def store_totals(self, row: Int) -> None:
        builder, scalar = self._f.builder, self._scalar
        for column, reduction in enumerate(self._program.reductions):
            lanes, rest = (builder.load(places[column]) for places in self._totals.values())
            total = scalar.combine(reduction, _across(self._wide, reduction, lanes), rest)
            scalar.store(total, row + WORD * column, torch.float64)


def _each_row(
    f: Function,
    program: Program,
    vectors: Sequence[Int],
    layout: Int,
    start: Int,
    stop: Int,
    emit: Callable[..., None],
) -> None:
    """Walk strided tensors along their innermost dimension. See `layout.loop_layout`."""
    sizes = [dtype.itemsize for dtype in program.dtypes]
    innermost, element = layout + 2 * WORD, f.variable(start)
    with f.while_(lambda: element < stop):
        rest, firsts = f.variable(element), [f.variable(vector) for vector in vectors]
        with f.range(0, layout[0]) as axis:
            dim = innermost + WORD * axis * (1 + layout[1])
            for index, (first, size) in enumerate(zip(firsts, sizes, strict=True)):
                first.set(first + rest % dim[0] * dim[1 + index] * size)
            rest.set(rest // dim[0])
        count = f.minimum(stop - element, innermost[0] - element % innermost[0])
        emit(firsts, [innermost[1 + i] * size for i, size in enumerate(sizes)], element, count)
        element.set(element + count)


def _width(program: Program) -> int:
    """Elements an iteration: one register's worth, unless more were measured to be faster."""
    register_bytes = 64 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 32
    packs = any(dtype.itemsize == 2 for dtype in program.dtypes)
    # Packing to 16 bits is quicker by pairs, and a lone sum would wait on its own last addition.
    registers = 4 if len(program.terms) == 1 or (packs and not program.terms) else 1
    if torch.int16 in program.dtypes:  # its decoding needs so many values that more would spill
        registers = min(registers, 2)
    return registers * register_bytes // program.working_dtype.itemsize


def _across(simd: Simd, reduction: Reduction, lanes: Any) -> Any:
    """Reduce a vector's lanes pairwise."""
    builder, half = simd.builder, simd.width // 2
    while half:
        order = ir.Constant(ir.VectorType(INT32, simd.width), [i ^ half for i in range(simd.width)])
        lanes = simd.combine(reduction, lanes, builder.shuffle_vector(lanes, lanes, order))
        half //= 2
    return builder.extract_element(lanes, INT32(0))


@contextmanager
def _subnormals_flushed(f: Function) -> Iterator[None]:
    """Moments decay through the subnormals, which x86 handles up to 100 times more slowly."""
    if not jit.IS_X86:
        yield
        return

    def call(name: str, place: Any) -> None:
        f.call_named(f"llvm.x86.sse.{name}", ir.VoidType(), f.builder.bitcast(place, POINTER))

    callers_mode = f.allocate(INT32(0))
    call("stmxcsr", callers_mode)
    flushing = f.builder.or_(f.builder.load(callers_mode), INT32(_FLUSH_SUBNORMALS))
    call("ldmxcsr", f.allocate(flushing))
    yield
    call("ldmxcsr", callers_mode)
