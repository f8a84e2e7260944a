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
    INT32,
    builtin,
    call,
    compiled,
    external,
    getter,
    int64_record,
    ints_at,
    on_stack,
    prefetch,
    reader,
)

CHANGED = -1
MOVED, MISSING, UNWATCHED = 1, 2, 4
"""A look finds CHANGED, or the sum of those of these that apply. See `Watch`."""

_ROW = int64_record("place", "type", "keys", "dtype", "dim", "device", "item_size", "bytes")
"""What a tensor was like. The size and the stride of each dimension follow."""
_JOB = int64_record(
    *("item_count", "items", "identities", "passing_count", "tensor_count", "rows"),
    *("addresses", "settled", "bodies", "keys_offset", "none", "list", "gather", "inspect"),
)
_row_at, _job_at = reader(_ROW), reader(_JOB)
_ROW_BYTES, _BODY_BYTES = _ROW.itemsize, tensors.BODY_BYTES
_TYPE, _PAYLOAD = tensors.TYPE_WORD, tensors.PAYLOAD_OFFSET
_AHEAD = 8  # how many tensors ahead a TensorImpl is fetched, from where it first was

_list_size, _list_item = external("PyList_Size", 1), external("PyList_GetItem", 2)
_dict_next = external("PyDict_Next", 4, numba.int32)
_to_int, _from_int = external("PyLong_AsLongLong", 1), external("PyLong_FromLongLong", 1)
_data_ptr, _dim, _sizes, _strides = map(getter, ("data_ptr", "dim", "sizes", "strides"))
_storage_size, _storage_offset = getter("storage_size"), getter("storage_offset")
_dtype, _device = getter("dtype", INT32), getter("device_index", INT32)


def items_of(roots: list[Any]) -> Iterator[Any]:
    """The objects that a look goes through. `roots` has some lists, and then a dict."""
    *lists, mapping = roots
    for members in lists:
        yield from members
        yield None
    for key, value in dict.items(mapping):
        yield key
        yield from dict.values(value) if isinstance(value, dict) else ()


def _gather(job_address: int, roots: int) -> int:
    """Note the addresses of the `items_of` the roots, and count them. No item is touched."""
    job = _job_at(job_address)
    items, count, last = ints_at(job.items), 0, _list_size(roots) - 1
    for root in range(last):
        members = _list_item(roots, root)
        if ints_at(members)[_TYPE] != job.list:
            return CHANGED
        size = _list_size(members)
        if count + size >= job.item_count:
            return CHANGED
        for index in range(size):
            items[count + index] = _list_item(members, index)
        items[count + size] = job.none
        count += size + 1
    mapping, outer, value = _list_item(roots, last), on_stack((0,)), on_stack((0,))
    while count < job.item_count and _dict_next(mapping, outer, job.items + 8 * count, value):
        count += 1
        inner = on_stack((0,))
        while _dict_next(ints_at(value)[0], inner, 0, job.items + 8 * count):
            count += 1
            if count > job.item_count:
                return CHANGED
    return count


def _look(boxed_job: int, roots: int) -> int:
    """Takes and gives Python objects."""
    job_address = _to_int(boxed_job)
    job = _job_at(job_address)
    if call(job.gather, (job_address, roots)) != job.item_count:
        return _from_int(CHANGED)
    items, identities = ints_at(job.items), ints_at(job.identities)
    for place in range(job.item_count):
        if identities[place] and identities[place] != items[place]:
            return _from_int(CHANGED)
        prefetch(items[place])
    present = 0
    for place in range(_list_size(_list_item(roots, 0))):
        present += items[place] != job.none
    return _from_int(call(job.inspect, (job_address, present)))


def _inspect(job_address: int, unwatched: int) -> int:
    """Compare each tensor with its row. Its type and dispatch keys vouch for what is read next.

    `unwatched` starts as the number of items in the first list that are not None.
    """
    job = _job_at(job_address)
    answer, next_row = 0, job.rows
    for index in range(job.tensor_count):
        row, steps = _row_at(next_row), ints_at(next_row + _ROW_BYTES)
        next_row += _ROW_BYTES + 16 * row.dim
        ahead = ints_at(job.bodies)[index + _AHEAD]
        for line in range(0, _BODY_BYTES, CACHE_LINE):
            prefetch(ahead + line)
        item, is_passing = ints_at(job.items)[row.place], index < job.passing_count
        if item == job.none and is_passing:
            ints_at(job.addresses)[index] = 0
            answer |= MISSING
            continue
        unwatched -= is_passing
        tensor = item + _PAYLOAD
        if (
            ints_at(item)[_TYPE] != row.type
            or ints_at(ints_at(tensor)[0] + job.keys_offset)[0] != row.keys
            or _dtype(tensor) != row.dtype
            or _dim(tensor) != row.dim
        ):
            return CHANGED
        if row.dim:
            sizes, strides = ints_at(_sizes(tensor)), ints_at(_strides(tensor))
            for axis in range(row.dim):
                size = sizes[axis]
                if size != steps[2 * axis] or (size > 1 and strides[axis] != steps[2 * axis + 1]):
                    return CHANGED
        address = ints_at(job.addresses)[index] = _data_ptr(tensor)
        if not is_passing:
            if address == ints_at(job.settled)[index]:
                continue
            answer |= MOVED
        room = _storage_size(tensor) - _storage_offset(tensor) * row.item_size
        if room < row.bytes or _device(tensor) != row.device:
            return CHANGED
    return answer | UNWATCHED if unwatched else answer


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
        fields |= {"gather": compiled(_gather).address, "inspect": compiled(_inspect).address}
        self._job = np.array(tuple(fields[name] for name in _JOB.names or ()), _JOB)
        self.look = builtin(_look, self._job.ctypes.data)
