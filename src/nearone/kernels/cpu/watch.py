"""Notice, in native code, any change to some containers and to where their tensors' data lie.

From Python, reading one tensor's address, dtype, sizes and strides takes as long as stepping a
thousand weights.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numba
import numpy as np
from torch import Tensor

from nearone.kernels.cpu import tensors
from nearone.kernels.cpu.native import (
    CACHE_LINE,
    at,
    builtin,
    external,
    int64_record,
    on_stack,
    prefetch,
)

CHANGED = -1
MOVED, MISSING, UNWATCHED = 1, 2, 4
"""A look finds CHANGED, or the sum of those of these that apply. See `Watch`."""

_ROW = int64_record("place", "type", "keys", "dtype", "dim", "device", "item_size", "bytes")
"""What a tensor was like. The size and the stride of each dimension follow."""
_JOB = int64_record(
    *("item_count", "items", "identities", "passing_count", "tensor_count", "rows"),
    *("addresses", "settled", "bodies", "keys_offset", "none", "list"),
)
_ROW_BYTES, _ROW_TYPE, _JOB_TYPE = _ROW.itemsize, numba.from_dtype(_ROW), numba.from_dtype(_JOB)
_TYPE, _PAYLOAD = tensors.TYPE_OFFSET, tensors.PAYLOAD_OFFSET
_AHEAD = 8  # how many tensors ahead a TensorImpl is fetched, from where it first was

_list_size, _list_item = external("PyList_Size", 1), external("PyList_GetItem", 2)
_dict_next = external("PyDict_Next", 4, numba.int32)
_to_int, _from_int = external("PyLong_AsLongLong", 1), external("PyLong_FromLongLong", 1)
_data_ptr, _dtype, _dim, _sizes, _strides, _device, _storage_size, _storage_offset = (
    external(f"aoti_torch_get_{name}", 2, numba.int32)
    for name in (
        *("data_ptr", "dtype", "dim", "sizes", "strides"),
        *("device_index", "storage_size", "storage_offset"),
    )
)


def items_of(roots: list[Any]) -> Iterator[Any]:
    """The objects that a look goes through. `roots` has some lists, and then a dict."""
    *lists, mapping = roots
    for members in lists:
        yield from members
        yield None
    for key, value in dict.items(mapping):
        yield key
        yield from dict.values(value) if isinstance(value, dict) else ()


def _look(boxed_job: int, roots: int) -> int:
    job = at(_to_int(boxed_job), _JOB_TYPE)
    items, count, last = at(job.items, numba.int64), 0, _list_size(roots) - 1

    # `items_of`, as addresses. Reference counts are left alone, so no object is touched yet.
    for root in range(last):
        members = _list_item(roots, root)
        if at(members + _TYPE, numba.int64)[0] != job.list:
            return _from_int(CHANGED)
        size = _list_size(members)
        if count + size >= job.item_count:
            return _from_int(CHANGED)
        for index in range(size):
            items[count + index] = _list_item(members, index)
        items[count + size] = job.none
        count += size + 1
    out = on_stack((0, 0, 0, 0, 0, 0, 0, 0, 0, 0))
    found, mapping = at(out, numba.int64), _list_item(roots, last)
    while count < job.item_count and _dict_next(mapping, out, out + 8, out + 16):
        items[count], found[3], more = found[1], 0, 1
        while more:
            count += 1
            if count > job.item_count:
                return _from_int(CHANGED)
            more = _dict_next(found[2], out + 24, 0, job.items + 8 * count)
    differs, unwatched = count != job.item_count, -job.passing_count
    first_length = _list_size(_list_item(roots, 0))
    for place in range(count):
        identity = at(job.identities, numba.int64)[place]
        differs |= (identity != 0) & (identity != items[place])
        unwatched += (place < first_length) & (items[place] != job.none)
        prefetch(items[place])
    if differs:
        return _from_int(CHANGED)

    # Each item is now known to be alive. A type and dispatch keys vouch for what is read next.
    answer, next_row, addresses = 0, job.rows, at(job.addresses, numba.int64)
    for index in range(job.tensor_count):
        row, steps = at(next_row, _ROW_TYPE), at(next_row + _ROW_BYTES, numba.int64)
        next_row += _ROW_BYTES + 16 * row.dim
        for line in range(0, tensors.BODY_BYTES, CACHE_LINE):
            prefetch(at(job.bodies, numba.int64)[index + _AHEAD] + line)
        item, is_passing = items[row.place], index < job.passing_count
        if (item == job.none) & is_passing:
            addresses[index], answer, unwatched = 0, answer | MISSING, unwatched + 1
            continue
        if at(item + _TYPE, numba.int64)[0] != row.type:
            return _from_int(CHANGED)
        tensor = item + _PAYLOAD
        if at(at(tensor, numba.int64)[0] + job.keys_offset, numba.int64)[0] != row.keys:
            return _from_int(CHANGED)
        _data_ptr(tensor, job.addresses + 8 * index)
        _dtype(tensor, out + 32)
        _dim(tensor, out + 40)
        if (at(out + 32, numba.int32)[0] != row.dtype) | (found[5] != row.dim):
            return _from_int(CHANGED)
        if row.dim:
            _sizes(tensor, out + 48)
            _strides(tensor, out + 56)
        for axis in range(row.dim):
            size, stride = at(found[6], numba.int64)[axis], at(found[7], numba.int64)[axis]
            differs |= (size != steps[2 * axis]) | ((stride != steps[2 * axis + 1]) & (size > 1))
        if is_passing | (addresses[index] != at(job.settled, numba.int64)[index]):
            answer |= MOVED * (not is_passing)
            _device(tensor, out + 32)
            _storage_size(tensor, out + 64)
            _storage_offset(tensor, out + 72)
            differs |= at(out + 32, numba.int32)[0] != row.device
            differs |= found[8] - found[9] * row.item_size < row.bytes
    return _from_int(CHANGED if differs else answer | UNWATCHED * (unwatched > 0))


def _row(place: int, model: Tensor) -> tuple[int, ...]:
    kind = id(type(model)), tensors.dispatch_keys(model), tensors.dtype_code(model.dtype)
    extent = model.dim(), model.get_device(), model.itemsize, model.nbytes
    steps = chain.from_iterable(zip(model.shape, model.stride(), strict=True))
    return (place, *kind, *extent, *steps)


class Watch:
    """Remembers what the `items_of` some roots were like, without keeping their tensors alive."""

    look: Callable[[list[Any]], int]
    """Compare the roots with what is remembered, and fill in `addresses`. The dict may have gained
    entries at its end."""

    def __init__(
        self,
        items: Sequence[Any],
        members: Mapping[int, Any],
        passing: Sequence[tuple[int, Tensor]],
        lasting: Sequence[int],
    ) -> None:
        """All of these name places among the items. The tensors must be dense.

        Args:
            members: the very objects that must be there.
            passing: where in the first list any tensor like this one may be, or None, which is
                reported as MISSING. Anything but None elsewhere in that list is UNWATCHED.
            lasting: the tensors whose data are reported as MOVED if they do not stay in place.
        """
        self._members = members  # kept, so that no other object takes their id
        identities = np.zeros(len(items), np.int64)
        identities[list(members)] = list(map(id, members.values()))
        models = [*passing, *((place, items[place]) for place in lasting)]
        self.addresses = np.array([model.data_ptr() for _, model in models], np.int64)
        """Of the passing tensors' data, with 0 for None, and then of the lasting ones'."""
        self.settled = self.addresses.copy()
        """Where the lasting tensors are expected. It is for the caller to follow a move."""
        self._arrays = {
            "items": np.zeros(len(items) + 1, np.int64),  # one spare, to find that there are more
            "identities": identities,
            "rows": np.fromiter(chain.from_iterable(_row(*model) for model in models), np.int64),
            "addresses": self.addresses,
            "settled": self.settled,
            "bodies": np.array([model._cdata for _, model in models] + [0] * _AHEAD, np.int64),
        }
        fields = {name: array.ctypes.data for name, array in self._arrays.items()}
        fields |= {"item_count": len(items), "passing_count": len(passing)}
        fields |= {"tensor_count": len(models), "keys_offset": tensors.keys_offset()}
        fields |= {"none": id(None), "list": id(list)}
        self._job = np.array(tuple(fields[name] for name in _JOB.names or ()), _JOB)
        self.look = builtin(_look, self._job.ctypes.data)
