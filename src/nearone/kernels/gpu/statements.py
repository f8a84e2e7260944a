"""Traced operations as lines of Triton."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch

from nearone.kernels.program import IDENTITIES, replay
from nearone.kernels.reductions import SUM, Reduction
from nearone.rules.xp import Value

TRITON_TYPES = {
    torch.float64: "tl.float64",
    torch.float32: "tl.float32",
    torch.float16: "tl.float16",
    torch.bfloat16: "tl.int16",  # moved as bits, which the interpreter and a GPU treat alike
    torch.int16: "tl.int16",
}

_EXPRESSIONS = {
    "add": "{0} + {1}",
    "multiply": "{0} * {1}",
    "multiply_add": "tl.fma({0}, {1}, {2})",
    "negate": "-{0}",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "shift": "{0} >> {1}",
    "less": "{0} < {1}",
    "equal": "{0} == {1}",
    "where": "tl.where({0}, {1}, {2})",
    # Triton's own maximum and minimum drop a NaN.
    "maximum": "tl.where({0} != {0}, {0}, tl.where({0} > {1}, {0}, {1}))",
    "minimum": "tl.where({0} != {0}, {0}, tl.where({0} < {1}, {0}, {1}))",
    "capped": "tl.where({0} > {largest}, {largest}, {0})",
    "abs": "tl.abs({0})",
    "floor": "tl.floor({0})",
    "power": "tl.exp({1} * tl.log({0}))",
    "expm1": "expm1({0})",
    "log1p": "log1p({0})",
    "integer": "{0}.to(tl.int32)",
    "to_bits": "{0}.to(tl.float32).to(tl.int32, bitcast=True)",
    "from_bits": "{0}.to(tl.float32, bitcast=True).to({float})",
}
# In float32 Triton's plain forms are approximate, and its exact ones take nothing else.
_BY_PRECISION = {
    torch.float32: {"divide": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"},
    torch.float64: {"divide": "{0} / {1}", "sqrt": "tl.sqrt({0})"},
}

PRELUDE = """
import triton
import triton.language as tl

# Kahan's forms, in which the rounding of u cancels. Triton's interpreter lacks libdevice's.
@triton.jit
def log1p(x):
    u = 1 + x
    return tl.where(u == 1, x, tl.log(u) * x / (u - 1))

@triton.jit
def expm1(x):
    u = tl.exp(x)
    return tl.where(u == 1, x, tl.where(u - 1 == -1, u - 1, (u - 1) * x / tl.log(u)))
"""


def constant(number: float, dtype: torch.dtype) -> str:
    """With its type spelt out, since Triton takes a bare literal for a float32."""
    return f'tl.full((), float("{number!r}"), {TRITON_TYPES[dtype]})'


def load(pointer: str, stored: torch.dtype, working: torch.dtype, mask: str) -> str:
    value = f"tl.load({pointer}{mask})"
    if stored == torch.int16:
        return f"{value}.to(tl.int32)"
    if stored == torch.bfloat16:
        value = f"({value}.to(tl.int32) << 16).to(tl.float32, bitcast=True)"
    return f"{value}.to({TRITON_TYPES[working]})"


def store(pointer: str, value: str, stored: torch.dtype, mask: str) -> str:
    if stored == torch.bfloat16:
        value = f"({value}.to(tl.float32).to(tl.int32, bitcast=True) >> 16)"
    elif stored == torch.float16:
        value = f"{value}.to(tl.float32)"
    return f"tl.store({pointer}, {value}.to({TRITON_TYPES[stored]}){mask})"


def statements(
    outputs: Iterable[Value],
    dtype: torch.dtype,
    leaves: Mapping[str, Callable[[Value], str]],
    prefix: str = "x",
) -> tuple[list[str], list[str]]:
    """The lines that compute `outputs`, and the variable that holds each."""
    lines: list[str] = []
    names = {"float": TRITON_TYPES[dtype], "largest": constant(torch.finfo(dtype).max, dtype)}

    def assign(expression: str) -> str:
        lines.append(f"{prefix}{len(lines)} = {expression}")
        return f"{prefix}{len(lines) - 1}"

    def operation(template: str, _: Value, *operands: str) -> str:
        return assign(template.format(*operands, **names))

    def leaf(expression: Callable[[Value], str], value: Value) -> str:
        return assign(expression(value))

    def literal(value: Value) -> str:
        if value.kind == "int":
            return f"tl.full((), {value.label}, tl.int32)"
        return constant(float(value.label), dtype)

    templates = _EXPRESSIONS | _BY_PRECISION[dtype]
    emitters = {name: partial(operation, template) for name, template in templates.items()}
    emitters |= {
        name: partial(leaf, make) for name, make in {**leaves, "constant": literal}.items()
    }
    return lines, replay(outputs, {**emitters, **IDENTITIES})


def reduced(reduction: Reduction, block: str, dtype: torch.dtype) -> str:
    """The reduction of a block's elements."""
    total = f"tl.{reduction.name}({block}, 0)"
    if reduction is SUM:
        return total
    # Triton's extremes drop a NaN, and this sum is 0 unless there is one.
    return f"({total} + tl.sum(tl.where({block} != {block}, {block}, {constant(0.0, dtype)}), 0))"
