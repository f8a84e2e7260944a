"""How tensors lie in memory, and which a fused kernel may reach through raw addresses."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nearone.kernels.program import KERNEL_DTYPES

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PAGE, _STAGGER_BYTES = 4096, 384
_MOST_TO_COPY = 2**17  # elements: all copies are alive at once, and above this slices are quick


def is_plain(tensor: Tensor) -> bool:
    """Whether the values lie in the tensor's own memory just as they read."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
        and torch._C._has_storage(tensor)
        and not tensor.is_meta
    )


class _Geometry(NamedTuple):
    steps: tuple[tuple[int, int], ...]
    """The stride and the size of each dimension whose stride matters."""
    extent: int
    """Elements from the first to the last, both included."""
    is_dense: bool


@lru_cache(maxsize=4096)
def _geometry_of(strides: tuple[int, ...], shape: tuple[int, ...]) -> _Geometry:
    steps = tuple(step for step in zip(strides, shape, strict=True) if step[1] > 1)
    covered, is_dense = 1, True
    for stride, size in sorted(steps):
        is_dense, covered = is_dense and stride == covered, covered * size
    return _Geometry(steps, 1 + sum(stride * (size - 1) for stride, size in steps), is_dense)


def _geometry(tensor: Tensor) -> _Geometry:
    return _geometry_of(tensor.stride(), tensor.shape)


def line_up(weights: Tensor, others: Iterable[Tensor]) -> bool:
    """Whether all fill a block of memory in the same order, so that one index serves them all."""
    if not is_plain(weights) or weights.numel() == 0:
        return False
    geometry, place = _geometry(weights), (weights.device, weights.shape)
    return geometry.is_dense and all(
        is_plain(other)
        and (other.device, other.shape) == place
        and _geometry(other) == geometry
        and other.dtype.to_real() in KERNEL_DTYPES
        for other in others
    )


def _span(tensor: Tensor) -> int:
    return _geometry(tensor).extent * tensor.element_size()


def has_its_memory(tensor: Tensor) -> bool:
    """False after the storage has been freed or shrunk, as sharding libraries do."""
    if not is_plain(tensor) or tensor.numel() == 0:
        return True
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return offset + _span(tensor) <= tensor.untyped_storage().nbytes()


def relaid(tensor: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """A copy with these strides, of a small CPU tensor of this shape. Anything else as it is."""
    suits = is_plain(tensor) and tensor.is_cpu and tensor.shape == shape
    differs = suits and tensor.stride() != strides
    if differs and tensor.numel() <= _MOST_TO_COPY and has_its_memory(tensor):
        return tensor.new_empty_strided(shape, strides).copy_(tensor.detach())
    return tensor


def repeats_elements(tensor: Tensor) -> bool:
    """Whether several elements are one place in memory, as after `expand`."""
    return (
        is_plain(tensor) and tensor.numel() > 0 and any(s == 0 for s, _ in _geometry(tensor).steps)
    )


def extents(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
    """The first address, and that after the last, of each tensor that has memory of its own."""
    return [(x.data_ptr(), x.data_ptr() + _span(x)) for x in tensors if is_plain(x) and x.numel()]


def overlapping(owners: Sequence[Iterable[Tensor]]) -> set[int]:
    """The owners with a tensor whose memory meets that of another tensor."""
    owned = sorted((*extent, owner) for owner, own in enumerate(owners) for extent in extents(own))
    found: set[int] = set()
    reach = reaching_owner = 0
    for start, end, owner in owned:
        if start < reach:
            found |= {owner, reaching_owner}
        if end > reach:
            reach, reaching_owner = end, owner
    return found


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    return torch.empty_like(tensor, device="meta").stride()


def staggered_zeros_like(model: Tensor, dtype: torch.dtype, stagger: int) -> Tensor:
    """Zeros that start at a place in a page of memory that `stagger` chooses.

    Large tensors otherwise all start at the same place. A dozen of them, read in step, would
    compete for one set of the CPU's cache.
    """
    if not (is_plain(model) and model.is_cpu) or model.numel() < _PAGE:
        return torch.zeros_like(model, dtype=dtype)
    size = model.numel() * dtype.itemsize
    memory = np.empty(size + _PAGE, np.uint8)  # unlike torch's, in huge pages if there are any
    start = (stagger * _STAGGER_BYTES - memory.ctypes.data) % _PAGE
    flat = torch.from_numpy(memory[start : start + size]).view(dtype).zero_()
    return flat.as_strided(model.shape, dense_strides(model))
