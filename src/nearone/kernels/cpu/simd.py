"""Traced operations as SIMD instructions in LLVM IR.

The vectors are explicit, so nothing hangs on the auto-vectoriser, and no operation is reordered:
a weight comes out the same whatever else its loop computes.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from llvmlite import ir

from nearone.kernels.cpu import jit
from nearone.kernels.cpu.native import INT32, Function, Int
from nearone.kernels.program import IDENTITIES, replay
from nearone.kernels.reductions import Reduction
from nearone.rules import xp
from nearone.rules.xp import Value

_STORED_AS = {
    torch.float64: ir.DoubleType(),
    torch.float32: ir.FloatType(),
    torch.float16: ir.IntType(16),
    torch.bfloat16: ir.IntType(16),
    torch.int16: ir.IntType(16),
}


class Simd:
    """Emits operations on `width` elements of `dtype` at once. A width of 1 gives plain scalars."""

    def __init__(self, function: Function, dtype: torch.dtype, width: int = 1) -> None:
        self.function, self.builder = function, function.builder
        self.dtype, self.width = dtype, width
        self._floats, self._ints = self._of(_STORED_AS[dtype]), self._of(INT32)
        self._singles = self._of(ir.FloatType())

    def _of(self, element: Any) -> Any:
        return element if self.width == 1 else ir.VectorType(element, self.width)

    def _filled(self, vector_type: Any, number: float) -> Any:
        return ir.Constant(vector_type, number if self.width == 1 else [number] * self.width)

    def constant(self, number: float) -> Any:
        return self._filled(self._floats, float(number))

    def splat(self, scalar: Any) -> Any:
        """A scalar in every lane."""
        if self.width == 1:
            return scalar
        empty = ir.Constant(self._of(scalar.type), ir.Undefined)
        first = self.builder.insert_element(empty, scalar, INT32(0))
        return self.builder.shuffle_vector(first, empty, self._filled(self._ints, 0))

    def indices(self, first: Int) -> Any:
        """The low 32 bits of each lane's element index."""
        steps = ir.Constant(self._ints, 0 if self.width == 1 else list(range(self.width)))
        return self.builder.add(self.splat(self.builder.trunc(first.ir, INT32)), steps)

    def _convert(self, x: Any, source: torch.dtype, target: torch.dtype) -> Any:
        if source == target:
            return x
        cast = self.builder.fpext if source.itemsize < target.itemsize else self.builder.fptrunc
        return cast(x, self._of(_STORED_AS[target]))

    def load(self, address: Int, dtype: torch.dtype, stride: Int | None = None) -> Any:
        """Consecutive elements or, with a `stride` in bytes, scattered ones."""
        b, element = self.builder, _STORED_AS[dtype]
        if stride is None or self.width == 1:
            x = b.load(address.pointer(self._of(element)), align=1)
        else:
            x = ir.Constant(self._of(element), ir.Undefined)
            for lane in range(self.width):
                one = b.load((address + lane * stride).pointer(element), align=1)
                x = b.insert_element(x, one, INT32(lane))
        if dtype == torch.int16:
            return b.sext(x, self._ints)
        if dtype == torch.bfloat16:  # the upper half of a float32
            return self._from_bits(b.shl(b.zext(x, self._ints), self._filled(self._ints, 16)))
        if dtype == torch.float16 and _converts_float16():
            x = b.fpext(b.bitcast(x, self._of(ir.HalfType())), self._singles)
            return self._convert(x, torch.float32, self.dtype)
        if dtype == torch.float16:
            return self._apply(_float16_from_bits, "int", b.zext(x, self._ints))
        return self._convert(x, dtype, self.dtype)

    def store(self, x: Any, address: Int, dtype: torch.dtype, stride: Int | None = None) -> None:
        """A value for 16 bits must be rounded already."""
        b, element = self.builder, _STORED_AS[dtype]
        if dtype == torch.int16:
            x = b.trunc(x, self._of(element))
        elif dtype == torch.bfloat16:
            x = b.trunc(b.lshr(self._to_bits(x), self._filled(self._ints, 16)), self._of(element))
        elif dtype == torch.float16 and _converts_float16():
            # Through float32, as few CPUs have an instruction to narrow a float64 this far.
            x = b.fptrunc(self._convert(x, self.dtype, torch.float32), self._of(ir.HalfType()))
            x = b.bitcast(x, self._of(element))
        elif dtype == torch.float16:
            x = b.trunc(self._apply(_float16_to_bits, "float", x), self._of(element))
        else:
            x = self._convert(x, self.dtype, dtype)
        if stride is None or self.width == 1:
            b.store(x, address.pointer(x.type), align=1)
        else:
            for lane in range(self.width):
                place = (address + lane * stride).pointer(element)
                b.store(b.extract_element(x, INT32(lane)), place, align=1)

    def _to_bits(self, x: Any) -> Any:
        return self.builder.bitcast(self._convert(x, self.dtype, torch.float32), self._ints)

    def _from_bits(self, bits: Any) -> Any:
        return self._convert(self.builder.bitcast(bits, self._singles), torch.float32, self.dtype)

    def _apply(self, formula: Callable[..., Value], kind: xp.Kind, *operands: Any) -> Any:
        """Emit a formula on values that have been emitted."""
        result = formula(*(Value("emitted", kind, label=operand) for operand in operands))
        return replay([result], self.emitters() | {"emitted": lambda leaf: leaf.label})[0]

    def combine(self, reduction: Reduction, a: Any, b: Any) -> Any:
        return self._apply(reduction.combine, "float", a, b)

    def sqrt_of_subnormals(self, _: Value, x: Any) -> Any:
        """The same result as `sqrt`, which is several times slower on a subnormal number."""

        def scaled(x: Value) -> Any:
            is_small = x < torch.finfo(self.dtype).tiny
            return xp.sqrt(x * xp.where(is_small, 2.0**64, 1.0)) * xp.where(is_small, 2.0**-32, 1.0)

        return self._apply(scaled, "float", x)

    def _call(self, name: str, _: Value, *operands: Any) -> Any:
        return self.function.call_named(name, self._floats, *operands)

    def _intrinsic(self, name: str) -> Callable[..., Any]:
        shape = f"v{self.width}" if self.width > 1 else ""
        return partial(self._call, f"llvm.{name}.{shape}f{8 * self.dtype.itemsize}")

    def emitters(self) -> dict[str, Callable[..., Any]]:
        """How to emit each traced operation, inputs aside."""
        b = self.builder

        def by_kind(on_floats: Any, on_ints: Any) -> Callable[..., Any]:
            def emit(value: Value, x: Any, y: Any) -> Any:
                return (on_ints if value.operands[0].kind == "int" else on_floats)(x, y)

            return emit

        def comparison(symbol: str) -> Callable[..., Any]:
            return by_kind(partial(b.fcmp_ordered, symbol), partial(b.icmp_signed, symbol))

        def extreme(symbol: str, _: Value, x: Any, y: Any) -> Any:
            chosen = b.select(b.fcmp_ordered(symbol, x, y), x, y)  # one instruction; NaN gives y
            return b.select(b.fcmp_unordered("uno", x, x), x, chosen)

        def constant(value: Value) -> Any:
            if value.kind == "int":
                return self._filled(self._ints, value.label)
            return self.constant(value.label)

        largest = self.constant(torch.finfo(self.dtype).max)
        return {
            **IDENTITIES,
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
            "less": comparison("<"),
            "equal": comparison("=="),
            "where": lambda _, condition, x, y: b.select(condition, x, y),
            "maximum": partial(extreme, ">"),
            "minimum": partial(extreme, "<"),
            "capped": lambda _, x: b.select(b.fcmp_ordered("<", largest, x), largest, x),
            "abs": self._intrinsic("fabs"),
            "sqrt": self._intrinsic("sqrt"),
            "power": self._intrinsic("pow"),
            "floor": self._intrinsic("floor"),
            "expm1": partial(self._call, "expm1"),
            "log1p": partial(self._call, "log1p"),
            "integer": lambda _, x: b.fptosi(x, self._ints),
            "to_bits": lambda _, x: self._to_bits(x),
            "from_bits": lambda _, x: self._from_bits(x),
        }


def _converts_float16() -> bool:
    """Without the instructions, LLVM would call a runtime library that this process lacks."""
    return not jit.IS_X86 or "+f16c" in jit.cpu()[1].split(",")


# float16 has 13 fewer bits of mantissa than float32, and its exponent's bias is 112 lower. Its
# subnormals are spaced like its first normal binade, so they are converted there.
_REBIAS, _SMALLEST_NORMAL = 112 << 23, 2.0**-14


def _float16_from_bits(bits: Value) -> Any:
    magnitude = (bits & 0x7FFF) * 2**13
    normal = xp.from_bits(magnitude + _REBIAS)
    subnormal = xp.from_bits(magnitude + (_REBIAS + 2**23)) - _SMALLEST_NORMAL
    x = xp.where(normal < _SMALLEST_NORMAL, subnormal, normal)
    x = xp.where(normal < 2.0**16, x, xp.from_bits(magnitude | 0x7F800000))
    return xp.where((bits & 0x8000) == 0, x, -x)


def _float16_to_bits(x: Value) -> Any:
    size = xp.where(abs(x) < 2.0**16, abs(x), 2.0**16)
    is_subnormal = size < _SMALLEST_NORMAL
    bits = (xp.to_bits(xp.where(is_subnormal, size + _SMALLEST_NORMAL, size)) - _REBIAS) >> 13
    bits = bits + xp.integer(xp.where(is_subnormal, -1024.0, xp.where(x == x, 0.0, 512.0)))
    return bits | ((xp.to_bits(x) >> 16) & 0x8000)
