"""Traced operations as SIMD instructions, in the LLVM IR that Numba compiles.

The vectors are explicit, so nothing hangs on the auto-vectoriser, and no operation is reordered:
a weight comes out the same whatever else its loop computes.
"""

from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba.core import cgutils

from nearone.kernels.cpu.native import INT32, emit_prefetch
from nearone.kernels.trace import Value

_STORED_AS = {
    torch.float64: ir.DoubleType(),
    torch.float32: ir.FloatType(),
    torch.float16: ir.HalfType(),
    torch.bfloat16: ir.IntType(16),
}


class Lanes:
    """Emits operations on `count` elements at once. A count of 1 gives plain scalars."""

    def __init__(self, builder: Any, dtype: torch.dtype, count: int) -> None:
        self.builder, self.dtype, self.count = builder, dtype, count
        self.floats, self.ints = self._of(_STORED_AS[dtype]), self._of(INT32)
        self._singles = self._of(ir.FloatType())

    def _of(self, element: Any) -> Any:
        return element if self.count == 1 else ir.VectorType(element, self.count)

    def _filled(self, lanes_type: Any, number: float) -> Any:
        return ir.Constant(lanes_type, number if self.count == 1 else [number] * self.count)

    def constant(self, number: float) -> Any:
        return self._filled(self.floats, float(number))

    def spread(self, scalar: Any) -> Any:
        """A scalar in every lane."""
        if self.count == 1:
            return scalar
        empty = ir.Constant(self._of(scalar.type), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, INT32(0))
        return self.builder.shuffle_vector(first, empty, self._filled(self.ints, 0))

    def positions(self, first: Any) -> Any:
        """The low 32 bits of each lane's element index."""
        steps = ir.Constant(self.ints, 0 if self.count == 1 else list(range(self.count)))
        return self.builder.add(self.spread(self.builder.trunc(first, INT32)), steps)

    def convert(self, x: Any, source: torch.dtype, target: torch.dtype) -> Any:
        if source == target:
            return x
        widen = source.itemsize < target.itemsize
        cast = self.builder.fpext if widen else self.builder.fptrunc
        return cast(x, self._of(_STORED_AS[target]))

    def _pointer(self, address: Any, dtype: torch.dtype, index: Any) -> Any:
        element = _STORED_AS[dtype]
        first = self.builder.gep(self.builder.inttoptr(address, element.as_pointer()), [index])
        return self.builder.bitcast(first, self._of(element).as_pointer())

    def load(self, address: Any, dtype: torch.dtype, index: Any) -> Any:
        x = self.builder.load(self._pointer(address, dtype, index), align=1)
        if dtype == torch.bfloat16:  # the upper half of a float32
            bits = self.builder.shl(self.builder.zext(x, self.ints), self._filled(self.ints, 16))
            x, dtype = self.builder.bitcast(bits, self._singles), torch.float32
        return self.convert(x, dtype, self.dtype)

    def store(self, x: Any, address: Any, dtype: torch.dtype, index: Any) -> None:
        if dtype == torch.bfloat16:
            bits = self.builder.lshr(self._to_bits(x), self._filled(self.ints, 16))
            x = self.builder.trunc(bits, self._of(_STORED_AS[dtype]))
        else:
            x = self.convert(x, self.dtype, dtype)
        self.builder.store(x, self._pointer(address, dtype, index), align=1)

    def prefetch(self, address: Any, dtype: torch.dtype, index: Any) -> None:
        emit_prefetch(self.builder, self._pointer(address, dtype, index))

    def _to_bits(self, x: Any) -> Any:
        return self.builder.bitcast(self.convert(x, self.dtype, torch.float32), self.ints)

    def _call(self, name: str, *operands: Any) -> Any:
        signature = ir.FunctionType(self.floats, [self.floats] * len(operands))
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self.builder.call(function, operands)

    def _intrinsic(self, name: str) -> Callable[..., Any]:
        shape = f"v{self.count}" if self.count > 1 else ""
        full_name = f"llvm.{name}.{shape}f{8 * self.dtype.itemsize}"
        return lambda _, *operands: self._call(full_name, *operands)

    def combine(self, reduction: str, total: Any, term: Any) -> Any:
        """The total of two totals."""
        if reduction == "sum":
            return self.builder.fadd(total, term)
        beats = self.builder.fcmp_ordered(">" if reduction == "max" else "<", term, total)
        return self.builder.select(beats, term, total)

    def emitters(self) -> dict[str, Callable[..., Any]]:
        """How to emit each traced operation, inputs aside."""
        b = self.builder

        def by_kind(on_floats: Any, on_ints: Any) -> Callable[..., Any]:
            return lambda value, x, y: (on_ints if value.kind == "int" else on_floats)(x, y)

        def constant(value: Value) -> Any:
            if value.kind == "int":
                return self._filled(self.ints, value.label)
            return self.constant(value.label)

        largest = self.constant(torch.finfo(self.dtype).max)
        return {
            "constant": constant,
            "add": by_kind(b.fadd, b.add),
            "multiply_add": self._intrinsic("fmuladd"),
            "multiply": by_kind(b.fmul, b.mul),
            "divide": lambda _, x, y: b.fdiv(x, y),
            "negate": lambda _, x: b.fneg(x),
            "and": lambda _, x, y: b.and_(x, y),
            "or": lambda _, x, y: b.or_(x, y),
            "xor": lambda _, x, y: b.xor(x, y),
            "shift": lambda _, x, y: b.ashr(x, y),
            "less": lambda _, x, y: b.fcmp_ordered("<", x, y),
            "equal": lambda _, x, y: b.fcmp_ordered("==", x, y),
            "where": lambda _, condition, x, y: b.select(condition, x, y),
            "capped": lambda _, x: self.combine("min", x, largest),
            "abs": self._intrinsic("fabs"),
            "sqrt": self._intrinsic("sqrt"),
            "power": self._intrinsic("pow"),
            "floor": self._intrinsic("floor"),
            # The C library's, so only for the float64 scalars of a schedule.
            "expm1": lambda _, x: self._call("expm1", x),
            "log1p": lambda _, x: self._call("log1p", x),
            "integer": lambda _, x: b.fptosi(x, self.ints),
            "to_bits": lambda _, x: self._to_bits(x),
            "from_bits": lambda _, x: self.convert(
                b.bitcast(x, self._singles), torch.float32, self.dtype
            ),
        }
