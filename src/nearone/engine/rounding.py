"""Stochastic rounding to 16 bits, so that on average no small update is lost.

The noise is a hash of the step, the tensor and the element. It needs no state, leaves torch's
generator alone, and is the same on every thread and every rank.
"""

import torch

from nearone.rules import xp
from nearone.rules.xp import Array, Value

_DROPPED_BITS = {torch.bfloat16: 16, torch.float16: 13}
_SIGN_BIT = -(2**31)
_FLOAT32_WHOLE_NUMBERS = 2.0**24
_GOLDEN_FRACTION, _ROOT_2_FRACTION = 0x61C88647, 0x6A09E667  # 2^32 times 2 - φ, and √2 - 1
_SMALLEST_NORMAL_FLOAT16 = 2.0**-14


def _scramble(x: Array) -> Array:
    """A bijection of the 32-bit integers in which each input bit reaches every output bit."""
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        x = (x ^ ((x >> 15) & 0x1FFFF)) * multiplier
    return x ^ ((x >> 15) & 0x1FFFF)


def noise(t: Array, stream: int) -> Array:
    """Integers whose upper bits are uniform, and independent between any two elements.

    This is multiply-add hashing with a new pair of constants for each step, tensor and stream.
    The pair does not depend on the element, so an element costs one multiplication.
    """
    offset = _scramble(_seed(stream) + _count(t))
    factor = _scramble(offset ^ 0x5BD1E995)
    return Value("element", "int") * xp.broadcast(factor) + xp.broadcast(offset)


def even_noise(t: Array, stream: int) -> Array:
    """Uniform integers that each element meets in an even sequence over the steps.

    A number that drifts by a small part of its spacing then moves at regular intervals. Under
    `noise` it would move at random ones, and stray further the longer it drifted. Multiples of
    the golden ratio are even over every n-th step too, so periodic data meets no bias.
    """
    offset = _seed(stream) + _count(t) * _GOLDEN_FRACTION
    return Value("element", "int") * _ROOT_2_FRACTION + xp.broadcast(offset)


def _seed(stream: int) -> Array:
    return _scramble(Value("position", "int") * 16 + (stream + 1))


def _count(t: Array) -> Array:
    return xp.integer(t - xp.floor(t / _FLOAT32_WHOLE_NUMBERS) * _FLOAT32_WHOLE_NUMBERS)


def dither(noise: Array, bits: int) -> Array:
    """What to add to a float32's bits before dropping this many of them."""
    return (noise >> (32 - bits)) & (2**bits - 1)


def round_stochastically(x: Array, dtype: torch.dtype, noise: Array) -> Array:
    """One of the two values of `dtype` next to `x`, chosen so that the mean is `x`.

    The dither can carry a NaN's payload into its sign bit, and leave a zero.
    """
    dropped = _DROPPED_BITS[dtype]

    def truncated(value: Array) -> Array:
        return xp.from_bits((xp.to_bits(value) + dither(noise, dropped)) & -(2**dropped))

    if dtype == torch.bfloat16:
        rounded = truncated(x)
    else:
        # float16's subnormals are spaced like its first normal binade, so they are rounded there.
        lift = xp.where(abs(x) < _SMALLEST_NORMAL_FLOAT16, _SMALLEST_NORMAL_FLOAT16, 0.0)
        magnitude = truncated(abs(x) + lift) - lift
        rounded = xp.from_bits(xp.to_bits(magnitude) | (xp.to_bits(x) & _SIGN_BIT))
    return xp.straight_through(rounded, x)
