"""Confirm, in native code, that a plan's tensors are as they were, and collect their addresses.

From Python, reading one tensor's address, dtype, sizes and strides takes as long as stepping a
thousand weights.

Memory safety rests on this file. The check and the CPU's kernel are one native call that holds the
GIL, so no other Python thread can free or replace a tensor between the two.
"""

from collections.abc import Callable
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from nearone import torch_internals
from nearone.kernels import layout
from nearone.kernels.cpu import jit
from nearone.kernels.cpu.native import CACHE_LINE, WORD, Function, Int, Struct, struct
from nearone.kernels.program import Ints, KernelError

CHANGED, MOVED, NEW_GRADIENT, NO_GRADIENT = 1, 2, 4, 8
"""The bits of a check's status. Any but the last keeps the kernel from running.

CHANGED: the plan no longer fits. MOVED: some weights have a new address, and so may overlap others.
NEW_GRADIENT: a parameter outside the plan has a gradient. NO_GRADIENT: one inside it has none.
"""
STALE = CHANGED | MOVED | NEW_GRADIENT
GRADIENT, WEIGHTS, STATE = range(3)
"""A tensor's role. Only a gradient is expected to move, and if it is None the rows up to the next
gradient are passed over."""

NO_MEMORY = 1
"""The address of an empty tensor, as 0 would mean that there is no gradient."""
Expected = tuple[Tensor, layout.Geometry | None]
"""A tensor as it must stay, with no geometry if only torch operations will touch it."""

_IDENTITY = struct("place", "object")
_ROW = struct("place", "key", "role", "slot", "form", "found")
"""The tensor is `objects[place]` or, given a `key`, `objects[place][key]`."""
_FORM = struct("type", "keys", "dtype", "device", "item_size", "bytes", "dim")
"""What a tensor must be like. The size and the stride of each dimension follow, unless `dim` is
-1, for a tensor with no geometry."""
_JOB = struct(
    *("object_count", "parameter_count", "identities", "identity_count", "rows", "row_count"),
    *("forms", "addresses", "has_moved"),
)
_CALL = struct("job", "function", "argument")
_TYPE_WORD = torch_internals.PAYLOAD_OFFSET // WORD - 1  # an object's header ends with its type


def _python(f: Function, name: str, *arguments: Int | int) -> Int:
    return f.call(jit.python_function(name), *arguments)


def _find_tensors(f: Function, job: Struct, objects: Int) -> Int:
    """Look each row's object up and check its type. Returns the status so far."""
    f.return_if(_python(f, "PyList_Size", objects) < job.object_count, CHANGED)
    with f.range(0, job.identity_count) as index:
        expected = Struct(_IDENTITY, job.identities, index)
        f.return_if(
            _python(f, "PyList_GetItem", objects, expected.place) != expected.object, CHANGED
        )
    unplanned, status, has_gradient = f.variable(), f.variable(), f.variable()
    with f.range(0, job.parameter_count) as position:
        unplanned.set(unplanned + (_python(f, "PyList_GetItem", objects, position) != id(None)))
    with f.range(0, job.row_count) as index:
        row = Struct(_ROW, job.rows, index)
        found = f.variable(_python(f, "PyList_GetItem", objects, row.place))
        with f.if_(row.role == GRADIENT):
            has_gradient.set(found != id(None))
            unplanned.set(unplanned - has_gradient)
            status.set(status | f.where(has_gradient, 0, NO_GRADIENT))
            job.addresses[row.slot] = 0
        row.found = 0
        with f.if_(has_gradient):
            with f.if_(row.key != 0):
                found.set(_python(f, "PyDict_GetItem", found, row.key))
                f.return_if(found == 0, CHANGED)
            f.return_if(found[_TYPE_WORD] != Struct(_FORM, job.forms + row.form).type, CHANGED)
            row.found = tensor = found + torch_internals.PAYLOAD_OFFSET
            for line in range(0, torch_internals.IMPL_BYTES, CACHE_LINE):
                f.prefetch(tensor[0] + line)
    return status | f.where(unplanned != 0, NEW_GRADIENT, 0)


def _compare_tensor(f: Function, job: Struct, row: Struct) -> None:
    """Its type and dispatch keys vouch for what is read after them."""
    tensor, form = row.found, Struct(_FORM, job.forms + row.form)

    def get(fact: str) -> Int:
        result = f.variable()
        f.call(torch_internals.c_function(f"aoti_torch_get_{fact}"), tensor, result.address)
        return result

    keys = (tensor[0] + torch_internals.dispatch_keys_offset())[0]
    f.return_if((keys != form.keys) | (get("dtype") != form.dtype), CHANGED)
    with f.if_(form.dim >= 0):
        f.return_if((get("dim") != form.dim) | (get("device_index") != form.device), CHANGED)
        with f.if_(form.dim > 0):
            sizes, strides, dims = (
                get("sizes"),
                get("strides"),
                job.forms + row.form + _FORM.itemsize,
            )
            with f.range(0, form.dim) as axis:
                size, stride = sizes[axis], strides[axis] * (sizes[axis] > 1)
                f.return_if((size != dims[2 * axis]) | (stride != dims[2 * axis + 1]), CHANGED)
        room = get("storage_size") - get("storage_offset") * form.item_size
        f.return_if((room < form.bytes) & (form.bytes > 0), CHANGED)
        address = f.where(form.bytes > 0, get("data_ptr"), NO_MEMORY)
        with f.if_((address != job.addresses[row.slot]) & (row.role != GRADIENT)):
            f.return_if(row.role == STATE, CHANGED)
            job.has_moved = MOVED
        job.addresses[row.slot] = address


def _validate(f: Function, job_address: Int, objects: Int) -> None:
    job = Struct(_JOB, job_address)
    status = _find_tensors(f, job, objects)
    with f.range(0, job.row_count) as index:
        row = Struct(_ROW, job.rows, index)
        with f.if_(row.found != 0):
            _compare_tensor(f, job, row)
    f.return_(status | job.has_moved)


def _validate_and_call(f: Function, boxed: Int, objects: Int) -> None:
    """Takes and gives Python objects. `boxed` is the address of a `_CALL` and of `_validate`."""
    words = _python(f, "PyLong_AsLongLong", boxed)
    call = Struct(_CALL, words)
    status = f.call((words + _CALL.itemsize)[0], call.job, objects)
    with f.if_((status & STALE == 0) & (call.function != 0)):
        f.call(call.function, call.argument)
    f.return_(_python(f, "PyLong_FromLongLong", status))


@cache
def _compiled() -> list[int]:
    try:
        return jit.compile_functions(_validate, _validate_and_call)
    except Exception as error:
        raise KernelError("cpu", f"native code cannot read tensors here: {error}") from error


class Validator:
    """What a list of objects must be like. The list begins with the parameters' gradients.

    It holds no tensor, so what the user replaces or offloads is freed at once.
    """

    def __init__(self, parameter_count: int) -> None:
        self._functions = _compiled()
        self._job = np.zeros((), _JOB)
        self._job["parameter_count"] = parameter_count
        self._tables = {name: np.zeros(0, np.int64) for name in ("identities", "rows", "forms")}
        self._added: dict[str, list[int]] = {name: [] for name in self._tables}
        self._forms: dict[tuple[Any, ...], int] = {}
        self._kept: list[Any] = []  # so that no other object takes the id of one

    def expect_object(self, place: int, expected: object) -> None:
        self._added["identities"] += place, id(expected)
        self._kept.append(expected)

    def expect_tensor(
        self, place: int, key: str | None, role: int, slot: int, expected: Expected
    ) -> None:
        """Its address is to go to that `slot` of the addresses."""
        like, geometry = expected
        keys = torch_internals.dispatch_keys(like)
        form = type(like), keys, like.dtype, like.get_device(), geometry
        if form not in self._forms:
            forms = self._added["forms"]
            self._forms[form] = WORD * (len(self._tables["forms"]) + len(forms))
            forms += id(type(like)), keys, torch_internals.dtype_code(like.dtype)
            forms += like.get_device() % 2**32, like.itemsize  # torch gives the index as an int32
            forms += (geometry.extent * like.itemsize, like.dim()) if geometry else (0, -1)
            forms += chain.from_iterable(geometry.dims if geometry else ())
        self._added["rows"] += (
            place,
            0 if key is None else id(key),
            role,
            slot,
            self._forms[form],
            0,
        )
        self._kept.append(key)

    def commit(self, addresses: Ints) -> None:
        """Put the expectations so far into effect."""
        job = self._job
        self._addresses = addresses  # kept alive, since native code holds only its address
        for name, added in self._added.items():
            self._tables[name] = np.concatenate([self._tables[name], np.array(added, np.int64)])
            job[name] = self._tables[name].ctypes.data
            added.clear()
        job["identity_count"] = self._tables["identities"].nbytes // _IDENTITY.itemsize
        job["row_count"] = self._tables["rows"].nbytes // _ROW.itemsize
        places = self._tables["identities"].view(_IDENTITY), self._tables["rows"].view(_ROW)
        job["object_count"] = 1 + max(table["place"].max(initial=0) for table in places)
        job["addresses"] = addresses.ctypes.data

    def accept_moves(self) -> None:
        """Until this, each check reports MOVED."""
        self._job["has_moved"] = 0

    def checked_call(self, function: int = 0, argument: int = 0) -> Callable[[list[Any]], int]:
        """A call that checks the objects and, unless they are STALE, runs `function(argument)`."""
        validate, validate_and_call = self._functions
        words = np.array([self._job.ctypes.data, function, argument, validate], np.int64)
        boxed = _Address(words.ctypes.data)
        boxed.owners = self, words
        return jit.as_method(validate_and_call, boxed)


class _Address(int):
    """An address that keeps alive what it points to."""

    owners: object
