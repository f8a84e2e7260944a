"""How tensors lie in memory, and which a compiled kernel may reach through raw addresses."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nearone.kernels.program import Ints
from nearone.torch_internals import has_real_storage

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_PAGE, _STAGGER_BYTES = 4096, 384
# A formula in torch operations holds several temporaries, so it takes this many elements at most.
# On the CPU that keeps them in the cache.
_CPU_SLICE, _DEVICE_SLICE = 2**20, 2**24


def is_plain(tensor: Tensor) -> bool:
    """Whether the values lie in the tensor's own memory just as they read."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_meta)
        and has_real_storage(tensor)
    )


def real_view(tensor: Tensor) -> Tensor:
    """A complex tensor is stepped as its real and imaginary parts."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


class Geometry(NamedTuple):
    dims: tuple[tuple[int, int], ...]
    """The size and the stride of each dimension. A stride that does not matter is 0."""
    extent: int
    """Elements from the first to the last, both included."""
    is_dense: bool
    repeats_elements: bool
    """Whether several elements are one place in memory, as after `expand`."""


@lru_cache(maxsize=4096)
def _geometry(shape: tuple[int, ...], strides: tuple[int, ...]) -> Geometry:
    dims = tuple((n, stride * (n > 1)) for n, stride in zip(shape, strides, strict=True))
    if 0 in shape:
        return Geometry(dims, 0, True, False)
    steps = sorted((stride, size) for size, stride in dims if size > 1)
    covered, is_dense = 1, True
    for stride, size in steps:
        is_dense, covered = is_dense and stride == covered, covered * size
    extent = 1 + sum(stride * (size - 1) for stride, size in steps)
    return Geometry(dims, extent, is_dense, any(stride == 0 for stride, _ in steps))


def geometry(tensor: Tensor) -> Geometry:
    return _geometry(tensor.shape, tensor.stride())


def has_its_memory(tensor: Tensor) -> bool:
    """False after the storage has been freed or shrunk, as sharding libraries do."""
    if not is_plain(tensor) or not (extent := geometry(tensor).extent):
        return True
    needed = (int(tensor.storage_offset()) + extent) * tensor.itemsize
    return needed <= tensor.untyped_storage().nbytes()


def loop_layout(vectors: Sequence[Tensor]) -> list[int]:
    """How a loop finds matching elements of a gradient, its weights and further vectors.

    Empty if all fill a block of memory in the same order, so that one index serves them all.
    Otherwise the numbers of dimensions and of vectors, then for each dimension its size and every
    vector's stride. The dimensions are in the order of the weights' strides, innermost first.
    """
    own = geometry(vectors[1])
    if own.is_dense and all(geometry(vector) == own for vector in vectors):
        return []
    views = [real_view(vector.detach()) for vector in vectors]
    dims = zip(views[1].shape, *(view.stride() for view in views), strict=True)
    ordered = sorted((dim for dim in dims if dim[0] > 1), key=lambda dim: dim[2])
    return [len(ordered), len(vectors), *(number for dim in ordered for number in dim)]


def overlapping(starts: Ints, lengths: Ints) -> NDArray[np.bool_]:
    """Which of these stretches of memory meet another."""
    order = starts.argsort()
    first, reach = starts[order], np.maximum.accumulate((starts + lengths)[order])
    meets_earlier = first[1:] < reach[:-1]
    found = np.zeros(len(starts), bool)
    found[order[1:][meets_earlier]] = found[order[:-1][meets_earlier]] = True
    return found


def slice_limit(tensor: Tensor) -> int:
    return _CPU_SLICE if tensor.is_cpu else _DEVICE_SLICE


def slices(
    vectors: Sequence[Tensor], limit: int | None = None, start: int = 0
) -> Iterator[tuple[int, Sequence[Tensor]]]:
    """Matching views of the vectors, each with its first element's index. Each has at most `limit`
    elements, by default `slice_limit`."""
    whole = vectors[0]
    limit = limit or slice_limit(whole)
    if whole.numel() <= limit or not all(map(is_plain, vectors)):
        yield start, vectors
        return
    row_size = whole.numel() // len(whole)
    rows = max(limit // row_size, 1)
    for first in range(0, len(whole), rows):
        cut = first if rows == 1 else slice(first, first + rows)
        yield from slices([vector[cut] for vector in vectors], limit, start + first * row_size)


def dense_strides(tensor: Tensor) -> tuple[int, ...]:
    return torch.empty_like(tensor, device="meta").stride()


def staggered_zeros_like(like: Tensor, dtype: torch.dtype, stagger: int) -> Tensor:
    """Zeros that start at a place in a page of memory that `stagger` chooses.

    Large tensors otherwise all start at the same place. A dozen of them, read in step, would
    compete for one set of the CPU's cache.
    """
    if not (is_plain(like) and like.is_cpu) or like.numel() < _PAGE:
        return torch.zeros_like(like, dtype=dtype)
    size = like.numel() * dtype.itemsize
    memory = np.empty(size + _PAGE, np.uint8)  # unlike torch's, in huge pages if there are any
    start = (stagger * _STAGGER_BYTES - memory.ctypes.data) % _PAGE
    flat = torch.from_numpy(memory[start : start + size]).view(dtype).zero_()
    return flat.as_strided(like.shape, dense_strides(like))
