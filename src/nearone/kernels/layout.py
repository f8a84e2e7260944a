"""Which tensors a fused kernel may reach through raw addresses."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from nearone.kernels.program import KERNEL_DTYPES

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_plain(tensor: Tensor) -> bool:
    """Whether the values lie in the tensor's own memory just as they read."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
        and torch._C._has_storage(tensor)
        and not tensor.is_meta
    )


def _steps(tensor: Tensor) -> list[tuple[int, int]]:
    """Stride and size of each dimension whose stride matters."""
    return [step for step in zip(tensor.stride(), tensor.shape, strict=True) if step[1] > 1]


def _is_dense(steps: list[tuple[int, int]]) -> bool:
    covered = 1
    for stride, size in sorted(steps):
        if stride != covered:
            return False
        covered *= size
    return True


def line_up(weights: Tensor, others: Iterable[Tensor]) -> bool:
    """Whether all fill a block of memory in the same order, so that one index serves them all."""
    if not is_plain(weights) or weights.numel() == 0:
        return False
    steps = _steps(weights)
    return _is_dense(steps) and all(
        is_plain(other)
        and other.dtype.to_real() in KERNEL_DTYPES
        and (other.device, other.shape) == (weights.device, weights.shape)
        and _steps(other) == steps
        for other in (weights, *others)
    )


def _span(tensor: Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    last = sum(stride * (size - 1) for stride, size in _steps(tensor))
    return (last + 1) * tensor.element_size()


def has_its_memory(tensor: Tensor) -> bool:
    """False after the storage has been freed or shrunk, as sharding libraries do."""
    if not is_plain(tensor) or tensor.numel() == 0:
        return True
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return offset + _span(tensor) <= tensor.untyped_storage().nbytes()


def repeats_elements(tensor: Tensor) -> bool:
    """Whether several elements are one place in memory, as after `expand`."""
    return is_plain(tensor) and tensor.numel() > 0 and any(s == 0 for s, _ in _steps(tensor))


def overlapping(owners: Sequence[Iterable[Tensor]]) -> set[int]:
    """The owners with a tensor whose memory meets that of another tensor."""
    extents = sorted(
        (tensor.data_ptr(), tensor.data_ptr() + _span(tensor), owner)
        for owner, tensors in enumerate(owners)
        for tensor in tensors
        if is_plain(tensor) and tensor.numel()
    )
    found: set[int] = set()
    reach = reaching_owner = 0
    for start, end, owner in extents:
        if start < reach:
            found |= {owner, reaching_owner}
        if end > reach:
            reach, reaching_owner = end, owner
    return found
