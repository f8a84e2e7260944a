"""Pickles that also hold lambdas and the classes of a script, and no copies of shared data."""

import io
import marshal
import pickle
from types import CodeType
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


def dumps(value: object, what: str, *, same_files: bool = False) -> bytes:
    """With `same_files`, for a reader on this machine, a memory map is stored as its path."""
    stream = io.BytesIO()
    try:
        _Pickler(stream, same_files).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise ValueError(
            f"The trial's {what} must pickle, to be sent or kept: {error}. Create that part where "
            "it is used, and do not hold on to it. With jobs=1 a workload need not pickle."
        ) from error
    return stream.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, same_files: bool) -> None:
        super().__init__(stream)
        self._same_files = same_files

    def reducer_override(self, value: Any) -> Any:
        # torch pickles a view's whole storage, so a list of n rows would hold the data n times.
        if type(value) is Tensor and _is_plain_view(value):
            place = tuple(value.shape), value.stride(), value.storage_offset()
            return torch.as_strided, (value._base, *place)
        if self._same_files and is_mapped(value):
            return _remap, (value.filename, value.shape, value.dtype, offset(value), value.strides)
        if isinstance(value, CodeType):  # cloudpickle drops the file's name from tracebacks
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _is_plain_view(tensor: Tensor) -> bool:
    base = tensor._base
    if base is None or base.requires_grad or tensor.requires_grad or tensor.is_nested:
        return False
    return base.dtype == tensor.dtype and not tensor.is_complex()


def is_mapped(value: object) -> bool:
    """Whether it is a view of a read-only file, which may be far larger than memory."""
    return isinstance(value, np.memmap) and value.filename is not None and value.mode == "r"


def offset(array: Any) -> int:
    """Where a mapped array starts in its file. A slice's own `offset` is that of the whole."""
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    return int(whole.offset + array.ctypes.data - whole.ctypes.data)


def _remap(
    file: str, shape: tuple[int, ...], dtype: Any, start: int, strides: tuple[int, ...]
) -> NDArray[Any]:
    return np.ndarray(shape, dtype, np.memmap(file, mode="r"), start, strides)
