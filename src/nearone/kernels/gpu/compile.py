"""Write the three kernels of a step for some programs, and hand them to Triton.

`advance` moves each tensor's schedule on, `apply` steps one tile of one tensor a block, and
`add_up` reduces the tiles' totals. All three take `ARGUMENTS`.
"""

import hashlib
import linecache
from collections.abc import Sequence
from functools import cache
from textwrap import indent
from types import ModuleType
from typing import Any, NamedTuple

import torch

from nearone.kernels.gpu.statements import PRELUDE, TRITON_TYPES, constant, load, statements, store
from nearone.kernels.program import (
    COEFFICIENT_COUNT,
    EMPTY_TOTAL,
    GRADIENT_SCALE,
    Program,
    working_dtype,
)
from nearone.kernels.trace import trace_program, trace_schedule
from nearone.schedules import Coefficients, Settings

ARGUMENTS = {
    "rows": "*i64",
    "gradients": "*i64",
    "settings": "*fp64",
    "tile_rows": "*i32",
    "results": "*fp64",
    "tile_totals": "*fp64",
    "row_count": "i32",
}
ROW_FIELDS = ("program", "group", "position", "size", "first_tile")
"""A row has these, then the addresses of its counters, then those of its vectors."""
OPTIONS = {
    "num_warps": 8,
    "enable_fp_fusion": False,  # the trace has fused what is to be fused
    "maxnreg": 255,  # left to itself, the assembler spills to fit one more block
}
ROWS_A_BLOCK = 256

_THREADS, _ACCESS_BYTES = 256, 16
_TICK = Coefficients._fields.index("tick")
_JIT = '@triton.jit(do_not_specialize=["row_count"])'
_SIGNATURE = ", ".join(ARGUMENTS)
_COMBINE = {"sum": "{} + {}", "max": "tl.maximum({}, {})", "min": "tl.minimum({}, {})"}


class Kernels(NamedTuple):
    advance: Any
    apply: Any
    add_up: Any
    tile: int


@cache
def compile_kernels(programs: tuple[Program, ...], counter_count: int) -> Kernels:
    """The programs must share their schedule, their dtypes and their totals."""
    writer = _Writer(programs, counter_count)
    parts = [PRELUDE, writer.advance(), *map(writer.tile_function, range(len(programs)))]
    source = "\n\n".join([*parts, writer.apply(), writer.add_up()]) + "\n"
    # Triton reads a kernel's source through `inspect`, which looks in this cache.
    name = f"<nearone kernels {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    module = ModuleType("nearone_kernels")
    exec(compile(source, name, "exec"), vars(module))
    return Kernels(module.advance, module.apply, module.add_up, writer.tile)


def _function(header: str, lines: Sequence[str], decorator: str = _JIT) -> str:
    return f"{decorator}\ndef {header}:\n" + indent("\n".join(lines), "    ")


def _nested(header: str, lines: Sequence[str]) -> list[str]:
    return [header, *(f"    {line}" for line in lines)]


class _Writer:
    def __init__(self, programs: Sequence[Program], counter_count: int) -> None:
        self.programs, self.counter_count = programs, counter_count
        self.dtypes = [dtype for _, dtype in programs[0].dtypes]
        self.working = working_dtype(programs[0].dtypes)
        self.reductions = list(programs[0].totals.values())
        self.row_width = len(ROW_FIELDS) + counter_count + len(self.dtypes) - 1
        self.result_width = COEFFICIENT_COUNT + len(self.reductions)
        # A thread makes one 16-byte access to the narrowest vector. With many vectors, eight
        # elements of each would not fit in its registers.
        narrowest = max(min(dtype.itemsize for dtype in self.dtypes), 4 * (len(self.dtypes) > 8))
        self.tile = _THREADS * _ACCESS_BYTES // narrowest

    def _field(self, field: str | int, mask: str = "") -> str:
        column = ROW_FIELDS.index(field) if isinstance(field, str) else len(ROW_FIELDS) + field
        return f"tl.load(rows + row * {self.row_width} + {column}{mask})"

    def _is_active(self) -> str:
        """`advance` leaves NaN in the row of a tensor that is not to be stepped."""
        if not self.counter_count:
            return "tl.load(gradients + row) != 0"
        return f"tl.load(results + row * {self.result_width} + {_TICK}) >= 0"

    def advance(self) -> str:
        trace, live = trace_schedule(self.programs[0].schedule), ", mask=live, other=0"
        lines = [
            f"row = tl.program_id(0).to(tl.int64) * {ROWS_A_BLOCK} + tl.arange(0, {ROWS_A_BLOCK})",
            "live = row < row_count",
            f"numbers = settings + {self._field('group', live)} * {len(Settings._fields)}",
            f"scale = tl.load(numbers + {GRADIENT_SCALE})",  # NaN if clipping has found a bad norm
            f"active = (tl.load(gradients + row{live}) != 0) & (scale == scale)",
            *(
                f"counter{index} = {self._field(index, live)}.to(tl.pointer_type(tl.float64))"
                for index in range(len(trace.counters))
            ),
        ]
        body, names = statements(
            trace.coefficients + trace.counters,
            torch.float64,
            {
                "setting": lambda x: f"tl.load(numbers + {x.label})",
                "counter": lambda x: f"tl.load(counter{x.label}, mask=active, other=0)",
            },
        )
        nan = constant(torch.nan, torch.float64)
        stores = [
            f"tl.store(results + row * {self.result_width} + {column}, "
            f"tl.where(active, {name}, {nan}), mask=live)"
            for column, name in enumerate(names[:COEFFICIENT_COUNT])
        ] + [
            f"tl.store(counter{index}, {name}, mask=active)"
            for index, name in enumerate(names[COEFFICIENT_COUNT:])
        ]
        return _function(f"advance({_SIGNATURE})", lines + body + stores)

    def _tile_arguments(self) -> str:
        addresses = ", ".join(f"address{index}" for index in range(len(self.dtypes)))
        return f"coefficients, totals, position, start, size, {addresses}"

    def tile_function(self, number: int) -> str:
        """WHOLE promises a full tile of aligned vectors, which allows 16-byte accesses."""
        trace, working = trace_program(self.programs[number]), self.working
        # Only `start` is 64 bits wide: offsets of that width would double the registers.
        lines = [
            f"lane = tl.arange(0, {self.tile})",
            f"inside = lane < tl.minimum(size - start, {self.tile}).to(tl.int32)",
        ]
        for index, dtype in enumerate(self.dtypes):
            pointer = f"address{index}.to(tl.pointer_type({TRITON_TYPES[dtype]}))"
            lines += [f"base{index} = {pointer} + start"]
        hints = [
            f"base{i} = tl.multiple_of(base{i}, {_ACCESS_BYTES})" for i in range(len(self.dtypes))
        ]
        lines += _nested("if WHOLE:", [*hints, "mask = None"]) + _nested("else:", ["mask = inside"])
        body, names = statements(
            [*trace.stores.values(), *trace.totals],
            working,
            {
                "vector": lambda x: load(
                    f"base{x.label} + lane", self.dtypes[x.label], working, ", mask=mask"
                ),
                "coefficient": lambda x: load(
                    f"coefficients + {x.label}", torch.float64, working, ""
                ),
                "total": lambda x: constant(EMPTY_TOTAL[self.reductions[x.label]], working),
                "tensor": lambda _: "position.to(tl.int32)",
                "element": lambda _: "start.to(tl.int32) + lane",
            },
        )
        lines += body
        for index, name in zip(trace.stores, names, strict=False):
            lines += [store(f"base{index} + lane", name, self.dtypes[index], ", mask=mask")]
        totals = zip(self.reductions, names[len(trace.stores) :], strict=True)
        for column, (reduction, name) in enumerate(totals):
            terms = f"tl.where(inside, {name}, {constant(EMPTY_TOTAL[reduction], working)})"
            lines += [f"tl.store(totals + {column}, tl.{reduction}({terms}, 0).to(tl.float64))"]
        header = f"program{number}({self._tile_arguments()}, WHOLE: tl.constexpr)"
        return _function(header, lines, "@triton.jit")

    def apply(self) -> str:
        vectors = range(len(self.dtypes))
        lines = [
            f"coefficients = results + row * {self.result_width}",
            f"totals = tile_totals + tile * {len(self.reductions)}",
            *(f"{field} = {self._field(field)}" for field in ("program", "position", "size")),
            f"start = (tile - {self._field('first_tile')}) * {self.tile}",
            "address0 = tl.load(gradients + row)",
            *(f"address{i} = {self._field(self.counter_count + i - 1)}" for i in vectors[1:]),
            f"misaligned = ({' | '.join(f'address{i}' for i in vectors)}) & {_ACCESS_BYTES - 1}",
            f"whole = (misaligned == 0) & (start + {self.tile} <= size)",
        ]
        for number in range(len(self.programs)):
            call = f"program{number}({self._tile_arguments()}, {{}})"
            paths = _nested("if whole:", [call.format(True)]) + _nested(
                "else:", [call.format(False)]
            )
            lines += _nested(f"if program == {number}:", paths)
        first = [
            "tile = tl.program_id(0).to(tl.int64)",
            "row = tl.load(tile_rows + tile).to(tl.int64)",
        ]
        return _function(f"apply({_SIGNATURE})", first + _nested(f"if {self._is_active()}:", lines))

    def add_up(self) -> str:
        """In a fixed order and with no atomics, so that a run repeats exactly."""
        empty = [constant(EMPTY_TOTAL[reduction], torch.float64) for reduction in self.reductions]
        lines = [
            "row = tl.program_id(0).to(tl.int64)",
            f"tile = {self._field('first_tile')}",
            f"count = ({self._field('size')} + {self.tile - 1}) // {self.tile}",
            f"end = tl.where({self._is_active()}, tile + count, tile)",
            *(f"total{c} = {x} + tl.zeros(({_THREADS},), tl.float64)" for c, x in enumerate(empty)),
        ]
        loop = [f"tiles = tile + tl.arange(0, {_THREADS})"]
        for column, reduction in enumerate(self.reductions):
            place = f"tile_totals + tiles * {len(empty)} + {column}"
            term = f"tl.load({place}, mask=tiles < end, other={empty[column]})"
            loop += [f"total{column} = " + _COMBINE[reduction].format(f"total{column}", term)]
        lines += _nested("while tile < end:", [*loop, f"tile += {_THREADS}"])
        for column, reduction in enumerate(self.reductions):
            place = f"results + row * {self.result_width} + {COEFFICIENT_COUNT + column}"
            lines += [f"tl.store({place}, tl.{reduction}(total{column}, 0))"]
        return _function(f"add_up({_SIGNATURE})", lines)
