"""Both moments of a weight in one 16-bit word.

From the top, a word has m's sign, v's 8 bits of exponent and first 2 of mantissa, and a 5-bit code
for |m|. The code is a float y from 1 to 224, with 3 bits of exponent and 2 of mantissa, and

    |m| = (y - 1) · unit · r

where r is the power of two nearest to √v, and `unit` is one number for the whole tensor. So v has
all of float32's range, and m is as precise at any scale of gradient. Both are rounded
stochastically: rounded to nearest, v could never fall by the 0.1% a step that β2 = 0.999 asks.
"""

import math
from functools import cache

import torch
from torch import Tensor

from nearone.engine import rounding
from nearone.kernels.program import Program
from nearone.kernels.reductions import MAX
from nearone.kernels.torch_ops import run as torch_ops
from nearone.rules import Moments, Step, Update, xp
from nearone.rules.base import bias_correction
from nearone.rules.xp import Array, Value
from nearone.torch_internals import is_dtensor, local

WORDS, UNIT = "packed_moments", "packed_unit"
"""The keys of a parameter's state. Checkpoints hold them, so another format needs other keys."""
DTYPE = torch.int16

_SIGN, _V_BITS, _HALVED_EXPONENT, _ONE = -(2**31), 0x7FE00000, 0x3F800000, 0x3F800000
_DROPPED_BITS, _LARGEST_CODE, _LARGEST_V = 21, 224.0, 1.75 * 2.0**127
_STEADY_UNIT = 0.05  # the codes reach at least 7.8 √v, and Adam's m is at most 7.3 √v
_ROOT_EXCESS = 1.5 / math.sqrt(2)  # the most by which halving a float's bits overstates its root
_STREAM = 14  # of rounding noise; the lower ones belong to the vectors


def first_word(moments: Moments, start: float) -> int:
    """For an m of 0, and the v nearest to `start`."""
    v = torch.tensor(start**2 if moments.is_root else start, dtype=torch.float32, device="cpu")
    return ((int(v.view(torch.int32)) + (1 << (_DROPPED_BITS - 1))) & _V_BITS) >> 16


def unit_after(moments: Moments, update: Update, step: Step) -> Array:
    """While v is still filling up from 0, m is larger beside it, and so the codes must be."""
    if not moments.fills_slowly:
        return xp.lift(_STEADY_UNIT)
    return _STEADY_UNIT / xp.sqrt(bias_correction(update.gap2, step.t))


def largest_ratio(moments: Moments, update: Update, step: Step) -> Array:
    """What Cauchy-Schwarz allows of |m| / √v, or None. Rounding must not carry a step beyond it.

    It is at least 2, since a limit near the 1 of a steady gradient would cut off half the noise.
    """
    if not moments.averages_squares:
        return None
    beta1, beta2 = 1.0 - update.gap1, 1.0 - update.gap2
    room = beta2 - beta1 * beta1
    bound = xp.where(room > 0.0, update.gap1 * xp.sqrt(beta2 / (update.gap2 * room)), math.inf)
    return xp.maximum(bound, 2.0) / xp.sqrt(bias_correction(update.gap2, step.t))


def decode(word: Array, unit: Array, moments: Moments, limit: Array = None) -> tuple[Array, Array]:
    """The first moment, within `limit` times √v, and the second."""
    bits = word * 2**16
    v_bits = bits & _V_BITS
    y = xp.from_bits((word & 31) * 2**_DROPPED_BITS + _ONE)
    size = (y * unit - unit) * xp.from_bits(((v_bits >> 1) & _HALVED_EXPONENT) + (64 << 23))
    if limit is not None:
        size = _at_most(size, limit / _ROOT_EXCESS * xp.from_bits((v_bits >> 1) + _ONE // 2))
    v = xp.from_bits(v_bits)
    return xp.from_bits(xp.to_bits(size) | (bits & _SIGN)), xp.sqrt(v) if moments.is_root else v


def encode(m: Array, second: Array, unit: Array, moments: Moments, t: Array) -> Array:
    """The word for new moments. `t` is the step count, which seeds the rounding."""
    m_noise, v_noise = rounding.noise(t, _STREAM), rounding.even_noise(t, _STREAM)
    v_bits = _dithered(_square(second, moments), _leaning_up(v_noise)) & _V_BITS
    y = _at_most(_relative(m, v_bits) * (1.0 / unit) + 1.0, _LARGEST_CODE)
    code = (_dithered(y, m_noise) - _ONE) >> _DROPPED_BITS
    return (((xp.to_bits(m) & _SIGN) | v_bits) >> 16) | code


def _at_most(x: Array, limit: Array) -> Array:
    """Unlike `xp.minimum` it drops a NaN, whose bits would spill into the other fields."""
    return xp.where(x < limit, x, limit)


def _square(second: Array, moments: Moments) -> Array:
    return _at_most(second * second, _LARGEST_V) if moments.is_root else second


def _leaning_up(noise: Array) -> Array:
    """Noise under which 1/√v, and with it the step, is about right on average.

    Were v itself right on average, it would fall 9% too fast in the log, since each move down is
    a larger part of the lower value. Steps would be 20% too long once v had fallen a hundredfold.
    So the lowest dithers, which send v down, are spread over 9/8 of their range.
    """
    return noise + ((noise & ((noise >> 31) ^ -1)) >> 3)


def _dithered(x: Array, noise: Array) -> Array:
    return xp.to_bits(x) + rounding.dither(noise, _DROPPED_BITS)


def _relative(m: Array, v_bits: Array) -> Array:
    """|m| / r. Where v has underflowed it is 0, or a step with no eps could be of any size."""
    inverse = xp.from_bits((((v_bits >> 1) & _HALVED_EXPONENT) ^ _HALVED_EXPONENT) + (63 << 23))
    return xp.where(xp.from_bits(v_bits) == 0.0, 0.0, abs(m) * inverse)


def pack(m: Tensor, second: Tensor, words: Tensor, moments: Moments, t: float) -> float:
    """Fill `words`, a slice at a time, and return their unit. For DTensors it is a collective."""
    vectors = [local(x) for x in (m, second, words)]
    measure, fill = _packing_programs(m.dtype, second.dtype, moments)
    largest = torch_ops.run(measure, [], [torch_ops.Operands(0, vectors[:2], [])]).item()
    if is_dtensor(words):
        largest = _over_ranks(largest, words)
    unit = max(largest / (_LARGEST_CODE - 1), _STEADY_UNIT)
    torch_ops.run(fill, [unit, t], [torch_ops.Operands(0, vectors, [])])
    return unit


def unpack(words: Tensor, unit: float, m: Tensor, second: Tensor, moments: Moments) -> None:
    """Fill `m` and `second`, a slice at a time."""
    operands = torch_ops.Operands(0, [local(x) for x in (m, second, words)], [])
    torch_ops.run(_unpacking_program(m.dtype, moments), [unit], [operands])


def _over_ranks(largest: float, sharded: Tensor) -> float:
    """All shards need one unit, or a checkpoint could not be cut up anew."""
    mesh = sharded.device_mesh  # type: ignore[attr-defined]
    value = torch.tensor(largest, dtype=torch.float32, device=mesh.device_type)
    for group in mesh.get_all_groups():
        torch.distributed.all_reduce(value, torch.distributed.ReduceOp.MAX, group)
    return value.item()


@cache
def _packing_programs(
    first: torch.dtype, second: torch.dtype, moments: Moments
) -> tuple[Program, Program]:
    m, v = (Value("vector", "float", label=i) for i in range(2))
    unit, t = (Value("scalar", "float", label=i) for i in range(2))
    ratio = _relative(m, xp.to_bits(_square(v, moments)) & _V_BITS)
    return (
        Program([first, second], terms=[(MAX, xp.where(ratio < math.inf, ratio, 0.0))]),
        Program([first, second, DTYPE], {2: encode(m, v, unit, moments, t)}),
    )


@cache
def _unpacking_program(dtype: torch.dtype, moments: Moments) -> Program:
    values = decode(Value("vector", "int", label=2), Value("scalar", "float", label=0), moments)
    return Program([dtype, dtype, DTYPE], dict(enumerate(values)))
