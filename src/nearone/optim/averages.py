"""Put an average into the parameters, and later their own values back, with no copy of either.

All of it goes a slice at a time. Where arithmetic alone would not lead back to the same bits, the
few elements concerned are kept aside.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from nearone.kernels import layout
from nearone.torch_internals import local


class Kept(NamedTuple):
    """Some elements of a slice."""

    indices: Tensor
    values: Tensor


def _kept(values: Tensor, where: Tensor) -> Kept:
    indices = where.reshape(-1).nonzero().squeeze(1)
    return Kept(indices.int(), values.reshape(-1)[indices])


def slices_of(buffer: Tensor, parameter: Tensor) -> Iterator[Sequence[Tensor]]:
    whole = [layout.real_view(local(x).detach()) for x in (buffer, parameter)]
    return (part for _, part in layout.slices(whole))


def swap_in(average: Tensor, parameter: Tensor, undo: ExitStack) -> None:
    """The average's memory holds the weights until `undo` is closed."""
    dtype, done = parameter.dtype.to_real(), list[Kept | None]()

    def swap_out() -> None:  # with new slices, in case the parameter has moved
        for (stored, weights), kept in zip(slices_of(average, parameter), done, strict=False):
            if kept is None:
                _exchange(stored, weights)
            else:
                _widen_back(stored, weights, dtype, kept)

    undo.callback(swap_out)
    for stored, weights in slices_of(average, parameter):
        if dtype.itemsize == 2:
            done.append(_narrow_into(stored, weights))
        else:
            _exchange(stored, weights)
            done.append(None)


def _exchange(a: Tensor, b: Tensor) -> None:
    held = a.clone()
    a.copy_(b)
    b.copy_(held)


def _narrow_into(average: Tensor, weights: Tensor) -> Kept:
    """Each float32 gives its nearest 16 bits to the weight, and holds the weight in their place.

    Its other half keeps the remainder, which is too large only below float16's normal numbers.
    """
    bits, rounded = average.view(torch.int32), average.to(weights.dtype)
    remainder = bits - rounded.float().view(torch.int32)
    kept = _kept(bits, remainder != remainder.short())
    bits.copy_((weights.view(torch.int16).int() << 16) | (remainder & 0xFFFF))
    weights.copy_(rounded)
    return kept


def _widen_back(average: Tensor, weights: Tensor, dtype: torch.dtype, kept: Kept) -> None:
    bits = average.view(torch.int32)
    whole = weights.to(bits.device, dtype).float().view(torch.int32) + bits.short()
    whole = whole.reshape(-1).index_put_((kept.indices,), kept.values)
    weights.copy_((bits >> 16).short().view(dtype))
    bits.copy_(whole.view(bits.shape))


def extrapolate(z: Tensor, y: Tensor, beta1: float) -> Kept:
    """Turn a slice of Schedule-Free's y into x. Returns what `interpolate` needs to be exact."""
    x = _from_z(z, y, 1 / beta1)
    kept = _kept(y, _from_z(z, x, beta1) != y)
    y.copy_(x)
    return kept


def interpolate(z: Tensor, x: Tensor, beta1: float, kept: Kept | None) -> None:
    """Turn it back. Without `kept`, a few elements end one rounding of x away from the old y."""
    y = _from_z(z, x, beta1).reshape(-1)
    if kept is not None:
        indices, old = kept.indices.to(x.device), kept.values.to(x)
        old_x = _from_z(z.to(x.device).reshape(-1)[indices], old, 1 / beta1)
        # Other weights may have been loaded since.
        y[indices] = torch.where(old_x == x.reshape(-1)[indices], old, y[indices])
    x.copy_(y.view(x.shape))


def _from_z(z: Tensor, point: Tensor, factor: float) -> Tensor:
    """z + factor (point - z), with one rounding, so that it can nearly always be undone."""
    wide = torch.float32 if point.itemsize == 2 or point.is_mps else torch.float64
    start = z.to(point.device).to(wide)
    moved = (point.to(wide) - start).mul_(factor).add_(start).to(point.dtype)
    return torch.where(point.isinf(), point, moved)
