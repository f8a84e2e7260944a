"""The array namespace that all of the mathematics is written over.

A formula takes `xp` and uses only it and Python's operators. Each back end passes its own `xp`,
so that one formula runs as torch operations and compiles for the CPU and the GPU.
"""

from typing import Any, Protocol, TypeAlias

Array: TypeAlias = Any
"""A float, a tensor or a traced value: whatever the namespace at hand computes with."""


class Namespace(Protocol):
    """Elementwise operations. Integers are 32 bits wide and wrap around."""

    def where(self, condition: Array, chosen: Array, otherwise: Array, /) -> Array: ...
    def maximum(self, a: Array, b: Array, /) -> Array:
        """The larger value. A NaN in `b` is passed on; one in `a` may not be."""

    def minimum(self, a: Array, b: Array, /) -> Array:
        """The smaller value, with NaN treated as in `maximum`."""

    def sqrt(self, x: Array, /) -> Array: ...
    def power(self, base: Array, exponent: Array, /) -> Array: ...
    def expm1(self, x: Array, /) -> Array: ...
    def log1p(self, x: Array, /) -> Array: ...
    def floor(self, x: Array, /) -> Array: ...
    def capped(self, x: Array, /) -> Array:
        """`x`, with +inf lowered to the largest finite value."""

    def integer(self, x: Array, /) -> Array:
        """A whole-numbered float as an integer."""

    def to_bits(self, x: Array, /) -> Array:
        """The bits of `x` as a float32, as an integer."""

    def from_bits(self, bits: Array, /) -> Array: ...
    def stand_in(self, rounded: Array, exact: Array, /) -> Array:
        """`rounded`, with the derivative of `exact`."""
