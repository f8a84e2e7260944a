"""Write the three kernels of a step for some programs, and hand them to Triton.

`prepare` works out each task's coefficients, `apply` steps one tile of one tensor a block, and
`combine` reduces the tiles' totals. Only `apply` changes a parameter or its state.
"""

import hashlib
import linecache
from collections.abc import Sequence
from functools import cache
from textwrap import indent
from types import ModuleType
from typing import Any, NamedTuple

import torch

from nearone.kernels.gpu.statements import (
    PRELUDE,
    TRITON_TYPES,
    constant,
    load,
    reduced,
    statements,
    store,
)
from nearone.kernels.program import SCALE_COLUMN, Program
from nearone.rules.xp import Value

ARGUMENTS = {
    "tasks": "*i64",
    "addresses": "*i64",
    "scalars": "*fp64",
    "tile_tasks": "*i32",
    "coefficients": "*fp64",
    "tile_totals": "*fp64",
    "results": "*fp64",
    "task_count": "i32",
}
"""Of all three kernels."""
TASK_FIELDS = ("program", "scalars", "position", "size", "addresses", "first_tile")
"""`scalars` and `addresses` are where the task's own begin in the tables of those names."""
OPTIONS = {
    "num_warps": 8,
    "enable_fp_fusion": False,  # the trace has fused what is to be fused
    "maxnreg": 255,  # left to itself, the assembler spills to fit one more block
    "sanitize_overflow": False,  # the rounding noise wraps on purpose, under TRITON_DEBUG too
}
TASKS_A_BLOCK = 256

_THREADS, _ACCESS_BYTES = 256, 16
# One compilation serves every launch, so the kernel that was checked is the one that runs.
_JIT = f"@triton.jit(do_not_specialize={list(ARGUMENTS)})"
_SIGNATURE = ", ".join(ARGUMENTS)
_FLOAT64_POINTER = "tl.pointer_type(tl.float64)"


class Kernels(NamedTuple):
    prepare: Any
    apply: Any
    combine: Any
    tile: int
    coefficient_width: int


@cache
def compile_kernels(programs: tuple[Program, ...]) -> Kernels:
    """The programs must agree in their dtypes, their number of counters and their results' form."""
    writer = _Writer(programs)
    parts = [PRELUDE, writer.prepare(), *map(writer.tile_function, range(len(programs)))]
    source = "\n\n".join([*parts, writer.apply(), writer.combine()]) + "\n"
    # Triton reads a kernel's source through `inspect`, which looks in this cache.
    name = f"<nearone kernels {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    module = ModuleType("nearone_kernels")
    exec(compile(source, name, "exec"), vars(module))
    return Kernels(module.prepare, module.apply, module.combine, writer.tile, writer.row_width)


def _function(header: str, lines: Sequence[str], decorator: str = _JIT) -> str:
    return f"{decorator}\ndef {header}:\n" + indent("\n".join(lines), "    ")


def _nested(header: str, lines: Sequence[str]) -> list[str]:
    return [header, *(f"    {line}" for line in lines)]


def _field(name: str, mask: str = "") -> str:
    return f"tl.load(tasks + task * {len(TASK_FIELDS)} + {TASK_FIELDS.index(name)}{mask})"


class _Writer:
    """A task's row of `coefficients` has 1 if it is stepped, its new counters, and then its own."""

    def __init__(self, programs: Sequence[Program]) -> None:
        self.programs, self.first = programs, programs[0]
        self.dtypes, self.reductions = self.first.dtypes, self.first.reductions
        self.counter_count = len(self.first.counters)
        self.first_coefficient = 1 + self.counter_count
        self.row_width = self.first_coefficient + max(len(p.hoisted.coefficients) for p in programs)
        # A thread makes one 16-byte access to the narrowest vector. With many vectors, eight
        # elements of each would not fit in its registers.
        narrowest = max(min(dtype.itemsize for dtype in self.dtypes), 4 * (len(self.dtypes) > 8))
        self.tile = _THREADS * _ACCESS_BYTES // narrowest

    def _is_active(self) -> str:
        if not self.counter_count:  # such a program has no scalars, and is not prepared
            return f"tl.load(addresses + {_field('addresses')}) != 0"
        return f"tl.load(coefficients + task * {self.row_width}) != 0"

    def prepare(self) -> str:
        live = ", mask=live, other=0"
        lines = [
            f"first = tl.program_id(0).to(tl.int64) * {TASKS_A_BLOCK}",
            f"task = first + tl.arange(0, {TASKS_A_BLOCK})",
            "live = task < task_count",
            f"numbers = scalars + {_field('scalars', live)}",
            f"own = addresses + {_field('addresses', live)}",
            f"scale = tl.load(numbers + {SCALE_COLUMN})",  # NaN if clipping has found a bad norm
            f"active = (tl.load(own{live}) != 0) & (scale == scale)",
            f"row = coefficients + task * {self.row_width}",
            "tl.store(row, active.to(tl.float64), mask=live)",
        ]

        def counter(leaf: Value) -> str:
            address = f"tl.load(own + {len(self.dtypes) + leaf.label}).to({_FLOAT64_POINTER})"
            return f"tl.load({address}, mask=active, other=0)"

        for number, program in enumerate(self.programs):
            body, names = statements(
                [*program.counters, *program.hoisted.coefficients],
                torch.float64,
                {"scalar": lambda leaf: f"tl.load(numbers + {leaf.label})", "counter": counter},
                prefix=f"x{number}_",
            )
            lines += [*body, f"mine = active & ({_field('program', live)} == {number})"]
            lines += [f"tl.store(row + {i}, {name}, mask=mine)" for i, name in enumerate(names, 1)]
        return _function(f"prepare({_SIGNATURE})", lines)

    def _tile_arguments(self) -> str:
        addresses = ", ".join(f"address{index}" for index in range(len(self.dtypes)))
        return f"row, totals, position, start, size, {addresses}"

    def tile_function(self, number: int) -> str:
        """WHOLE promises a full tile of aligned vectors, which allows 16-byte accesses."""
        (_, stores, terms), working = self.programs[number].hoisted, self.first.working_dtype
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
            [*stores.values(), *terms],
            working,
            {
                "vector": lambda x: load(
                    f"base{x.label} + lane", self.dtypes[x.label], working, ", mask=mask"
                ),
                "coefficient": lambda x: load(
                    f"row + {self.first_coefficient + x.label}", torch.float64, working, ""
                ),
                "position": lambda _: "position.to(tl.int32)",
                "element": lambda _: "start.to(tl.int32) + lane",
            },
        )
        lines += body
        for index, name in zip(stores, names, strict=False):
            lines += [store(f"base{index} + lane", name, self.dtypes[index], ", mask=mask")]
        for i, (each, name) in enumerate(zip(self.reductions, names[len(stores) :], strict=True)):
            lines += [
                f"terms{i} = tl.where(inside, {name}, {constant(each.identity, working)})",
                f"tl.store(totals + {i}, {reduced(each, f'terms{i}', working)}.to(tl.float64))",
            ]
        header = f"program{number}({self._tile_arguments()}, WHOLE: tl.constexpr)"
        return _function(header, lines, "@triton.jit")

    def apply(self) -> str:
        vectors = range(len(self.dtypes))
        lines = [
            f"row = coefficients + task * {self.row_width}",
            f"totals = tile_totals + tile * {len(self.reductions)}",
            *(f"{name} = {_field(name)}" for name in ("program", "position", "size")),
            f"start = (tile - {_field('first_tile')}) * {self.tile}",
            f"own = addresses + {_field('addresses')}",
            *(f"address{index} = tl.load(own + {index})" for index in vectors),
            f"misaligned = ({' | '.join(f'address{i}' for i in vectors)}) & {_ACCESS_BYTES - 1}",
            f"whole = (misaligned == 0) & (start + {self.tile} <= size)",
        ]
        for number in range(len(self.programs)):
            call = f"program{number}({self._tile_arguments()}, {{}})"
            paths = _nested("if whole:", [call.format(True)])
            paths += _nested("else:", [call.format(False)])
            lines += _nested(f"if program == {number}:", paths)
        for index in range(self.counter_count):
            counter = f"tl.load(own + {len(vectors) + index}).to({_FLOAT64_POINTER})"
            lines += [f"tl.store({counter}, tl.load(row + {1 + index}), mask=start == 0)"]
        first = [
            "tile = tl.program_id(0).to(tl.int64)",
            "task = tl.load(tile_tasks + tile).to(tl.int64)",
        ]
        return _function(f"apply({_SIGNATURE})", first + _nested(f"if {self._is_active()}:", lines))

    def combine(self) -> str:
        """In a fixed order and with no atomics, so that a run repeats exactly."""
        empty = [constant(reduction.identity, torch.float64) for reduction in self.reductions]
        lines = [
            "task = tl.program_id(0).to(tl.int64)",
            f"active = {self._is_active()}",
            f"tile = {_field('first_tile')}",
            f"count = ({_field('size')} + {self.tile - 1}) // {self.tile}",
            "end = tl.where(active, tile + count, tile)",
            *(f"total{i} = {x} + tl.zeros(({_THREADS},), tl.float64)" for i, x in enumerate(empty)),
        ]

        def combined(i: int) -> Value:
            place = f"tile_totals + tiles * {len(empty)} + {i}"
            texts = f"tl.load({place}, mask=tiles < end, other={empty[i]})", f"total{i}"
            total: Value = self.reductions[i].combine(
                *(Value("text", "float", (), x) for x in texts)
            )
            return total

        totals = [combined(i) for i in range(len(empty))]
        body, names = statements(totals, torch.float64, {"text": lambda leaf: leaf.label})
        loop = [f"tiles = tile + tl.arange(0, {_THREADS})", *body]
        loop += [f"total{i} = {name}" for i, name in enumerate(names)]
        lines += _nested("while tile < end:", [*loop, f"tile += {_THREADS}"])
        row = f"coefficients + task * {self.row_width} + {self.first_coefficient}"
        nan = constant(torch.nan, torch.float64)
        values = [
            f"tl.where(active, tl.load({row} + {i}), {nan})"
            for i in range(len(self.first.reported))
        ]
        values += [reduced(x, f"total{i}", torch.float64) for i, x in enumerate(self.reductions)]
        lines += [
            f"tl.store(results + task * {len(values)} + {i}, {x})" for i, x in enumerate(values)
        ]
        return _function(f"combine({_SIGNATURE})", lines)
