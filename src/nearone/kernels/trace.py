"""Record a formula as a list of operations, for the back ends that compile it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from nearone.kernels.program import Program, Site
from nearone.schedules import Coefficients, Schedule, Settings

Kind = Literal["float", "int", "bool"]
Emitted = TypeVar("Emitted")


def _operator(name: str, *, swap: bool = False, kind: Kind | None = None) -> Callable[..., Any]:
    def method(self: "Value", other: Any) -> "Value":
        operands = (self, _lift(other, self.kind))
        return Value(name, kind or self.kind, operands[::-1] if swap else operands)

    return method


class Value:
    """An operation on earlier values, or a leaf: an input or a constant, told by its `label`."""

    def __init__(
        self, operation: str, kind: Kind, operands: tuple["Value", ...] = (), label: Any = None
    ) -> None:
        self.operation, self.kind, self.operands, self.label = operation, kind, operands, label

    __mul__ = __rmul__ = _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __rshift__ = _operator("shift")
    __lt__, __gt__ = _operator("less", kind="bool"), _operator("less", swap=True, kind="bool")
    __eq__ = _operator("equal", kind="bool")

    def __add__(self, other: Any) -> "Value":
        """A product is fused with its sum here, by the formula's shape alone.

        Left to a compiler, that would depend on what else uses the product, and so a monitor could
        change the weights' last bits.
        """
        other = _lift(other, self.kind)
        for product, rest in (self, other), (other, self):
            if product.operation == "multiply" and self.kind == "float":
                return Value("multiply_add", "float", (*product.operands, rest))
        return Value("add", self.kind, (self, other))

    __radd__ = __add__

    def __sub__(self, other: Any) -> "Value":
        return self + -_lift(other)

    def __rsub__(self, other: Any) -> "Value":
        return _lift(other) - self

    def __neg__(self) -> "Value":
        if self.operation == "multiply":
            return Value("multiply", self.kind, (-self.operands[0], self.operands[1]))
        return Value("negate", self.kind, (self,))

    def __abs__(self) -> "Value":
        return Value("abs", self.kind, (self,))

    def __bool__(self) -> bool:
        raise TypeError("A rule cannot branch on a value that changes; use xp.where.")


def _lift(x: Any, kind: Kind = "float") -> Value:
    return x if isinstance(x, Value) else Value("constant", kind, label=x)


def _function(name: str, takes: Kind = "float", gives: Kind = "float") -> Callable[..., Any]:
    return lambda _, *operands: Value(name, gives, tuple(_lift(x, takes) for x in operands))


class _Recorder:
    """The `Namespace` that records."""

    where, capped = _function("where"), _function("capped")
    sqrt, power, floor = _function("sqrt"), _function("power"), _function("floor")
    expm1, log1p = _function("expm1"), _function("log1p")
    integer, to_bits = _function("integer", gives="int"), _function("to_bits", gives="int")
    from_bits = _function("from_bits", takes="int")

    def maximum(self, a: Any, b: Any) -> Any:
        return self.where(_lift(a) > b, a, b)

    def minimum(self, a: Any, b: Any) -> Any:
        return self.where(_lift(a) < b, a, b)

    def stand_in(self, rounded: Any, exact: Any) -> Any:
        return rounded


class ScheduleTrace(NamedTuple):
    """Values in terms of the leaves "setting" and "counter", labelled by position."""

    coefficients: list[Value]
    counters: list[Value]


class ProgramTrace(NamedTuple):
    """Values in terms of the leaves "vector" and "coefficient", by position, and the `Site`."""

    stores: dict[int, Value]
    totals: list[Value]
    """The running totals after one more element, from the leaves "total" before it."""


def _leaves(operation: str, names: Iterable[str]) -> dict[str, Value]:
    return {name: Value(operation, "float", label=index) for index, name in enumerate(names)}


def trace_schedule(schedule: Schedule) -> ScheduleTrace:
    settings = Settings(**_leaves("setting", Settings._fields))
    k, counters = schedule.advance(_Recorder(), settings, _leaves("counter", schedule.counters))
    return ScheduleTrace([_lift(x) for x in k], [counters[name] for name in schedule.counters])


def trace_program(program: Program) -> ProgramTrace:
    vectors = _leaves("vector", dict(program.dtypes))
    k = Coefficients(**_leaves("coefficient", Coefficients._fields))
    site = Site(Value("tensor", "int"), Value("element", "int"))
    xp, before = _Recorder(), _leaves("total", program.totals)
    stores, terms = program.apply(xp, vectors, k, site)
    # Extremes pass over a NaN; sums report it.
    take_in = {"sum": Value.__add__, "max": xp.maximum, "min": xp.minimum}
    return ProgramTrace(
        {vectors[name].label: _lift(value) for name, value in stores.items()},
        [take_in[kind](_lift(terms[name]), before[name]) for name, kind in program.totals.items()],
    )


def replay(
    outputs: Iterable[Value], emitters: Mapping[str, Callable[..., Emitted]]
) -> list[Emitted]:
    """Emit what `outputs` need, each operation once, as `emitter(value, *emitted_operands)`."""
    emitted: dict[int, Emitted] = {}

    def emit(value: Value) -> Emitted:
        if id(value) not in emitted:
            emitted[id(value)] = emitters[value.operation](value, *map(emit, value.operands))
        return emitted[id(value)]

    return [emit(value) for value in outputs]
