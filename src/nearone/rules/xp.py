"""The array operations that all of a step's mathematics is written with.

They compute nothing. A formula is called once on placeholders, which records it as a graph of
`Value`s, and each back end turns that graph into its own code. Integers are 32 bits wide and wrap.
"""

from collections.abc import Callable
from typing import Any, Literal, TypeAlias

Kind = Literal["float", "int", "bool"]
Array: TypeAlias = Any
"""A `Value` or a Python number."""


def _operator(name: str, *, swap: bool = False, kind: Kind | None = None) -> Callable[..., Any]:
    def method(self: "Value", other: Any) -> "Value":
        operands = (self, lift(other, self.kind))
        return Value(name, kind or self.kind, operands[::-1] if swap else operands)

    return method


class Value:
    """An operation on earlier values, or a leaf: an input or a constant, told by its `label`."""

    def __init__(
        self, operation: str, kind: Kind, operands: tuple["Value", ...] = (), label: Any = None
    ) -> None:
        self.operation, self.kind, self.operands, self.label = operation, kind, operands, label
        self.is_scalar: bool = operation in ("constant", "scalar", "counter") or (
            kind != "int" and bool(operands) and all(x.is_scalar for x in operands)
        )
        """Whether it is the same for all of a tensor's elements. Such values are computed once a
        tensor, in float64."""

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
        other = lift(other, self.kind)
        for product, rest in (self, other), (other, self):
            if product.operation == "multiply" and self.kind == "float" and not product.is_scalar:
                return Value("multiply_add", "float", (*product.operands, rest))
        return Value("add", self.kind, (self, other))

    __radd__ = __add__

    def __sub__(self, other: Any) -> "Value":
        return self + lift(-other, self.kind)

    def __rsub__(self, other: Any) -> "Value":
        return lift(other) - self

    def __neg__(self) -> "Value":
        if self.operation == "multiply":
            return Value("multiply", self.kind, (-self.operands[0], self.operands[1]))
        return Value("negate", self.kind, (self,))

    def __abs__(self) -> "Value":
        return Value("abs", self.kind, (self,))

    def __bool__(self) -> bool:
        raise TypeError("A rule cannot branch on a value that changes; use xp.where.")


def lift(x: Array, kind: Kind = "float") -> Value:
    return x if isinstance(x, Value) else Value("constant", kind, label=x)


def _function(name: str, takes: Kind = "float", gives: Kind = "float") -> Callable[..., Array]:
    return lambda *operands: Value(name, gives, tuple(lift(x, takes) for x in operands))


where, sqrt, power = _function("where"), _function("sqrt"), _function("power")
maximum, minimum = _function("maximum"), _function("minimum")
"""A NaN on either side is passed on."""
floor, expm1, log1p = _function("floor"), _function("expm1"), _function("log1p")
"""These three are for scalars only."""
capped = _function("capped")
"""The value, with +inf lowered to the largest finite one."""
integer = _function("integer", gives="int")
"""A whole-numbered float as an integer."""
to_bits, from_bits = _function("to_bits", gives="int"), _function("from_bits", takes="int")
"""Between a float32 and its bits."""
broadcast = _function("broadcast", takes="int", gives="int")
"""An integer that is the same for a whole tensor, repeated for each of its elements."""
straight_through = _function("straight_through")
"""Its first argument, with the derivative of its second."""


def fade(old: Array, gap: Array, addition: Array, *, may_overflow: bool = False) -> Array:
    """(1 - gap) old + addition.

    A small gap is subtracted, since 1 - gap would round. A large one is not, since old - old would
    swamp the addition. With `may_overflow`, an infinite `old` stays infinite and gives no NaN.
    """
    small = lift(gap) < 0.5
    kept, dropped = where(small, 1.0, 1.0 - gap), where(small, gap, 0.0)
    return kept * old + (addition - dropped * (capped(old) if may_overflow else old))


def lerp(old: Array, new: Array, gap: Array) -> Array:
    """(1 - gap) old + gap new: a moving average whose decay is 1 - gap."""
    average = fade(old, gap, gap * new)
    average.label = ("lerp", old, new, lift(gap))  # torch has one operation for all of this
    return average
