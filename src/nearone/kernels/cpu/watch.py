"""Notice, in native code, any change to a list of objects and to where its tensors' data lie.

From Python, reading one tensor's address, dtype, sizes and strides takes as long as stepping a
thousand weights.
"""

import ctypes
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from nearone.kernels.cpu.native import address_of, at, call, compiled, on_stack, torch_function

CHANGED, SAME, MOVED = range(3)

# A Python tensor holds its at::Tensor straight after the object header, which ends with the type.
_PAYLOAD = object.__basicsize__
_TYPE = _PAYLOAD - 8
_GETTERS = ("data_ptr", "dtype", "dim", "sizes", "strides", "storage_size", "storage_offset")
_FIELDS = ("count", "table", "answer", "movable", "none", "get_item", *_GETTERS)
_JOB = np.dtype([(name, np.int64) for name in _FIELDS])
_ANSWER = _FIELDS.index("answer")
_JOB_TYPE = numba.from_dtype(_JOB)


def _compare(items: int, job_address: int) -> None:
    """Go through the rows that `_row` wrote, and leave at the first difference."""
    job = at(job_address, _JOB_TYPE)
    job.answer, answer, place = CHANGED, SAME, job.table
    for _ in range(job.count):
        row = at(place, numba.int64)
        item = call(job.get_item, (items, row[0]))
        if item != row[1]:
            return
        place += 24
        if row[2] == 0:
            continue
        if at(item + _TYPE, numba.int64)[0] != row[2]:
            return
        tensor, out = item + _PAYLOAD, on_stack((0, 0, 0, 0, 0))
        found = at(out, numba.int64)
        call(job.data_ptr, (tensor, out))
        call(job.dtype, (tensor, out + 8))
        call(job.dim, (tensor, out + 16))
        if found[0] != row[3] and row[0] < job.movable:
            row[3], answer = found[0], MOVED
        if (found[0] ^ row[3]) | (found[1] ^ row[4]) | (found[2] ^ row[5]):
            return
        place += 24 + 16 * row[5]
        for axis in range(row[5]):
            if axis == 0:
                call(job.sizes, (tensor, out + 24))
                call(job.strides, (tensor, out + 32))
            size, stride = at(found[3], numba.int64)[axis], at(found[4], numba.int64)[axis]
            if (size ^ row[6 + 2 * axis]) | (stride ^ row[7 + 2 * axis]):
                return
    job.answer = answer


def _locate(items: int, job_address: int) -> None:
    """Fill in the table's first `count` entries. After them come item sizes and byte counts."""
    job = at(job_address, _JOB_TYPE)
    table, missing, job.answer = at(job.table, numba.int64), 0, -1
    for index in range(job.count):
        item, table[index] = call(job.get_item, (items, index)), 0
        if item == job.none:
            missing += 1
            continue
        out = on_stack((0, 0))
        call(job.storage_size, (item + _PAYLOAD, out))
        call(job.storage_offset, (item + _PAYLOAD, out + 8))
        room = at(out, numba.int64)[0] - at(out, numba.int64)[1] * table[job.count + index]
        if room < table[2 * job.count + index]:
            return
        call(job.data_ptr, (item + _PAYLOAD, job.table + 8 * index))
    job.answer = missing


@cache
def _dtype_code(dtype: torch.dtype) -> int:
    name = str(dtype).removeprefix("torch.")
    return int(ctypes.CFUNCTYPE(ctypes.c_int32)(torch_function(f"aoti_torch_dtype_{name}"))())


def _row(index: int, tensor: Tensor) -> list[int]:
    steps = chain.from_iterable(zip(tensor.shape, tensor.stride(), strict=True))
    data = tensor.data_ptr(), _dtype_code(tensor.dtype), tensor.dim()
    return [index, id(tensor), id(type(tensor)), *data, *steps]


@cache
def _c_functions() -> dict[str, int]:
    """The functions that the native code calls, once it is seen that they take its tensors."""
    probe = torch.zeros(1, device="cpu")
    capsule = torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(probe)
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    handle = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    if ctypes.string_at(handle, 8) != ctypes.string_at(id(probe) + _PAYLOAD, 8):
        raise RuntimeError(
            f"This release of nearone cannot read the tensors of torch {torch.__version__}. "
            "Upgrade nearone, or use an earlier torch."
        )
    getters = {name: torch_function(f"aoti_torch_get_{name}") for name in _GETTERS}
    return {"none": id(None), "get_item": address_of(ctypes.pythonapi.PyList_GetItem), **getters}


class _Walk:
    """A native function, with its table, to call on a list."""

    def __init__(
        self, function: Callable[..., None], count: int, table: Iterable[int], movable: int = 0
    ) -> None:
        self.table = np.fromiter(table, np.int64)
        fields = {"count": count, "table": self.table.ctypes.data, "answer": 0, "movable": movable}
        fields |= _c_functions()
        self._job = (ctypes.c_int64 * len(_FIELDS))(*map(fields.__getitem__, _FIELDS))
        holding_the_gil = ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.c_void_p)
        self._function = holding_the_gil(compiled(function).address)

    def __call__(self, items: list[Any]) -> int:
        self._function(items, self._job)
        return self._job[_ANSWER]


class Watch:
    """Remembers some items of a list, without keeping its tensors alive."""

    def __init__(self, items: list[Any], member_count: int, tensors: Iterable[int]) -> None:
        """The first items are watched for identity, and those at `tensors` for layout too."""
        self._members = items[:member_count]  # kept, so that no other object takes their id
        rows = [[index, id(member), 0] for index, member in enumerate(self._members)]
        rows += [_row(index, items[index]) for index in tensors]
        self._length = len(items)
        self._compare = _Walk(_compare, len(rows), chain.from_iterable(rows), member_count)

    def compare(self, items: list[Any]) -> int:
        """MOVED if all that differs from the last call is where some members' data lie."""
        return self._compare(items) if len(items) == self._length else CHANGED


class Locator:
    """Finds the addresses of tensors that are known to be dense, and typed and sized like these."""

    def __init__(self, models: Sequence[Tensor]) -> None:
        sizes = [0] * len(models), [t.itemsize for t in models], [t.nbytes for t in models]
        self.locate = _Walk(_locate, len(models), chain(*sizes))
        """Takes a list of tensors and None. Gives how many are None, or -1 if one lacks memory."""
        self.addresses = self.locate.table[: len(models)]
        """What `locate` found, with 0 for None."""
