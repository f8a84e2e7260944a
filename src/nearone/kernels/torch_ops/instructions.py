"""Put a program's operations in order, in the forms for which torch is quickest.

Written out plainly, Adam's step would take twice the passes over memory that torch's does. So
scalar factors are folded into `add`, `addcmul` and `addcdiv`, and a result overwrites what is not
needed again.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, cast

import torch

from nearone.kernels.program import Program
from nearone.kernels.torch_ops.operations import OPERATIONS, call
from nearone.rules import xp
from nearone.rules.xp import Value

METHODS = {
    **dict.fromkeys(["mul", "div", "add", "lerp", "sqrt", "abs", "pow", "clamp_min", "clamp_max"]),
    **{"add_scaled": "alpha", "addcmul": "value", "addcdiv": "value"},
}
"""The methods that a tensor and a list of tensors both have, with the keyword of a last factor."""
OVERRIDDEN = ("where", "from_bits", "position", "element", "broadcast")
"""The operations on tensors that depend on which ones are being stepped."""
_RENAMED = {"divide": "div", "power": "pow", "maximum": "clamp_min", "minimum": "clamp_max"}
_RENAMED |= {"sqrt": "sqrt", "abs": "abs"}
_ONE = xp.lift(1.0)


class Instructions(NamedTuple):
    run: Callable[..., list[Any]]
    """From the leaves by kind, and the `OVERRIDDEN` operations by name, to the stores, the
    counters, the reported scalars and the terms."""
    methods: Sequence[str]
    takes_lists: bool
    """Whether every tensor operation has a multi-tensor form."""


@cache
def instructions(program: Program, *, fused: bool) -> Instructions:
    """Only `fused` ones use `METHODS`, which take no tensor as a factor and hide from autograd."""
    terms = (term for _, term in program.terms)
    outputs = [*program.stores.values(), *program.counters, *program.reported, *terms]
    if fused:
        outputs = list(map(_Fuser(program.working_dtype).fuse, outputs))
    # The stores are copied one by one, so none may read a vector that another overwrites.
    for index, value in enumerate(outputs[: len(program.stores)]):
        if value.operation == "vector":
            outputs[index] = _method("mul", value, _ONE) if fused else value * _ONE
    order = _in_order(outputs)
    takes_lists = (
        fused
        and not program.terms
        and set(program.dtypes) == {program.working_dtype}
        and all(x.is_scalar or x.label == "method" or x.operation == "vector" for x in order)
    )

    last_use = {id(x): value for value in order for x in value.operands}
    last_use |= dict.fromkeys(map(id, outputs), _ONE)
    stores = dict(zip(program.stores, outputs, strict=False))
    in_place = _in_place(order, stores, last_use) if takes_lists else set()

    # As straight Python, since a loop over the instructions would cost as much as small tensors do.
    names = {id(value): f"x{index}" for index, value in enumerate(order)}
    lines = []
    for value in order:
        operands = [names[id(x)] for x in value.operands]
        lines += [f"{names[id(value)]} = {_expression(value, operands, id(value) in in_place)}"]
        lines += {f"del {names[id(x)]}" for x in value.operands if last_use[id(x)] is value}
    lines += [f"return [{', '.join(names[id(value)] for value in outputs)}]"]
    scope = {"call": call, "operations": OPERATIONS, "inf": math.inf, "nan": math.nan}
    exec("def run(leaves, overrides):\n    " + "\n    ".join(lines), scope)
    methods = [value.operation for value in order if value.label == "method"]
    return Instructions(cast(Any, scope["run"]), methods, takes_lists)


def _in_place(
    order: Sequence[Value], stores: Mapping[int, Value], last_use: Mapping[int, Value]
) -> set[int]:
    """The ids of the methods that can overwrite their first operand.

    A vector's own memory is overwritten only on the way to its own new value.
    """
    on_the_way = {id(x): vector for vector, new in stores.items() for x in _chain(new)}
    memory = {id(x): x.label for x in order if x.operation == "vector"}
    found = set()
    for value in order:
        if value.label == "method" and last_use[first := id(value.operands[0])] is value:
            if first not in memory:
                found.add(id(value))
            elif memory[first] == on_the_way.get(id(value)):
                found.add(id(value))
                memory[id(value)] = memory[first]
    return found


def _expression(value: Value, operands: list[str], in_place: bool) -> str:
    name = value.operation
    if name == "constant":
        return repr((int if value.kind == "int" else float)(value.label))
    if name in ("vector", "scalar", "counter"):
        return f"leaves[{name!r}][{value.label}]"
    if value.label != "method":
        table = "operations" if value.is_scalar or name not in OVERRIDDEN else "overrides"
        return f"{table}[{name!r}]({', '.join(operands)})"
    if keyword := METHODS[name]:
        operands[-1] = f"{keyword}={operands[-1]}"
    method = f"call({name.removesuffix('_scaled') + '_' * in_place!r}, {', '.join(operands)})"
    if in_place and name == "mul" and value.operands[1].is_scalar:
        return f"{operands[0]} if {operands[1]} == 1 else {method}"
    return method


def _in_order(outputs: Sequence[Value]) -> list[Value]:
    """Each after its operands. The first operand comes last, so that it can be overwritten."""
    seen: dict[int, Value] = {}

    def visit(value: Value) -> None:
        if id(value) not in seen:
            for operand in reversed(value.operands):
                visit(operand)
            seen[id(value)] = value

    for output in outputs:
        visit(output)
    return list(seen.values())


def _chain(value: Value) -> list[Value]:
    """A value, its first operand, that one's first operand, and so on."""
    return [value, *(_chain(value.operands[0]) if value.operands else ())]


def _method(name: str, *operands: Value) -> Value:
    return Value(name, "float", operands, label="method")


class _Fuser:
    def __init__(self, dtype: torch.dtype) -> None:
        self._largest = xp.lift(torch.finfo(dtype).max)
        self._done: dict[int, tuple[Value, Value]] = {}

    def fuse(self, value: Value) -> Value:
        if id(value) not in self._done:
            self._done[id(value)] = value, self._fused(value)  # kept, so that its id stays its own
        return self._done[id(value)][1]

    def _fused(self, value: Value) -> Value:
        operation, operands = value.operation, value.operands
        if value.is_scalar or not operands:
            return value
        if value.kind == "float":
            match operation, value.label:
                case _, ("lerp", old, new, gap) if gap.is_scalar and not new.is_scalar:
                    return _method("lerp", self.fuse(old), self.fuse(new), gap)
                case "multiply_add", _:
                    return self._sum(operands[0] * operands[1], operands[2])
                case "add", _:
                    return self._sum(*operands)
                case "multiply" | "negate", _:
                    factor, rest = _factored(value)
                    if factor is _ONE:
                        return _method("mul", *map(self.fuse, rest.operands))
                    return _method("mul", self.fuse(rest), factor)
                case "capped", _:
                    return _method("clamp_max", self.fuse(operands[0]), self._largest)
            if operation in _RENAMED and not operands[0].is_scalar:
                return _method(_RENAMED[operation], *map(self.fuse, operands))
        return Value(operation, value.kind, tuple(map(self.fuse, operands)))

    def _sum(self, a: Value, b: Value) -> Value:
        if a.is_scalar or b.is_scalar:
            return _method("add", *map(self.fuse, (b, a) if a.is_scalar else (a, b)))
        # The result takes the place of the `base`, so a vector that may be stored is the best one.
        base, addend = sorted((a, b), key=lambda x: _rank_as_base(_factored(x)[1]))
        factor, rest = _factored(addend)
        fused = {"multiply": "addcmul", "divide": "addcdiv"}.get(rest.operation)
        if fused and not rest.operands[0].is_scalar and not rest.operands[1].is_scalar:
            return _method(fused, self.fuse(base), *map(self.fuse, rest.operands), factor)
        return _method("add_scaled", self.fuse(base), self.fuse(rest), factor)


def _rank_as_base(value: Value) -> int:
    if value.operation == "vector":
        return 0 if value.label else 1  # the gradient is never overwritten
    return 2 if value.operation in ("multiply", "divide") else 1


def _factored(value: Value) -> tuple[Value, Value]:
    """A scalar and the rest, whose product is the value."""
    if value.operation == "negate":
        factor, rest = _factored(value.operands[0])
        return -factor, rest
    if value.operation != "multiply":
        return _ONE, value
    a, b = value.operands
    if a.is_scalar or b.is_scalar:
        factor, rest = _factored(b if a.is_scalar else a)
        return factor * (a if a.is_scalar else b), rest
    (factor_a, rest_a), (factor_b, rest_b) = _factored(a), _factored(b)
    if factor_a is _ONE and factor_b is _ONE:
        return _ONE, value
    return factor_a * factor_b, rest_a * rest_b
