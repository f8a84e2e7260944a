"""Addresses and C calls, for code that Numba compiles."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any, cast

import numba
import numpy as np
import torch
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import DTypeLike

INT32, INT64 = ir.IntType(32), ir.IntType(64)
CACHE_LINE = 64
_METH_O = 8  # a method of one argument
_TORCH = ctypes.CDLL(torch._C.__file__ if os.name == "posix" else "torch_cpu.dll")


def reader(dtype: DTypeLike) -> Any:
    """Takes an address to the record there or, for a kind of number, to a pointer to index."""
    pointer = numba.from_dtype(np.dtype(dtype))
    if not isinstance(pointer, numba.types.Record):
        pointer = numba.types.CPointer(pointer)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return intrinsic(lambda _, address: (pointer(numba.int64), generate))


ints_at, floats_at = reader(np.int64), reader(np.float64)


@intrinsic  # type: ignore[untyped-decorator]
def call(_: Any, function: Any, values: Any) -> Any:
    """Call the C function at an address with a tuple of int64. Use the result only if it is one."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        signature = ir.FunctionType(INT64, [INT64] * len(values))
        callee = builder.inttoptr(arguments[0], signature.as_pointer())
        return builder.call(callee, cgutils.unpack_tuple(builder, arguments[1]))

    return numba.int64(numba.int64, values), generate


@intrinsic  # type: ignore[untyped-decorator]
def on_stack(_: Any, values: Any) -> Any:
    """The address of a copy of a tuple."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        return builder.ptrtoint(cgutils.alloca_once_value(builder, arguments[0]), INT64)

    return numba.int64(values), generate


def emit_prefetch(builder: Any, pointer: Any) -> None:
    """Ask for a cache line. This never faults, so the pointer may be anything."""
    signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, INT32, INT32, INT32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    to_read, all_cache_levels, as_data = INT32(0), INT32(3), INT32(1)
    place = builder.bitcast(pointer, cgutils.voidptr_t)
    builder.call(function, [place, to_read, all_cache_levels, as_data])


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, address: Any) -> Any:
    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> None:
        emit_prefetch(builder, builder.inttoptr(arguments[0], cgutils.voidptr_t))

    return numba.void(numba.int64), generate


def int64_record(*names: str) -> np.dtype[np.void]:
    return np.dtype([(name, np.int64) for name in names])


@cache
def compiled(function: Callable[..., int | None]) -> Any:
    """A function of int64 arguments as a C function. It must not raise: nothing would hear it."""
    result = numba.int64 if function.__annotations__.get("return") is int else numba.void
    signature = result(*[numba.int64] * function.__code__.co_argcount)
    # The rewrites are for arrays, and only slow the compiler.
    return numba.cfunc(signature, error_model="numpy", _nrt=False, no_rewrites=True)(function)


def builtin(function: Callable[[int, int], int], first: object) -> Callable[[Any], Any]:
    """A function of two Python objects' addresses as a method of `first`. It holds the GIL.

    It must return a new reference. A call takes a tenth of the time of one through ctypes.
    """
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    create = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return create(ctypes.addressof(_definition(function)), first, None)  # type: ignore[no-any-return]


class _MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def _definition(function: Callable[[int, int], int]) -> _MethodDefinition:
    definition = _MethodDefinition(function.__name__.encode(), compiled(function).address, _METH_O)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # methods read it even at shutdown
    return definition


def symbol(name: str) -> int:
    """The address of a function of Python's or torch's stable C interface."""
    library = ctypes.pythonapi if name.startswith("Py") else _TORCH
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def _linked(name: str) -> str:
    """The name under which compiled code finds a `symbol`."""
    alias = f"nearone_{name}"  # Numba declares some of Python's itself, with other types
    binding.add_symbol(alias, symbol(name))
    return alias


def external(name: str, argument_count: int, result: Any = numba.int64) -> Callable[..., int]:
    """A `symbol` for compiled code to call with int64 arguments."""
    signature = result(*[numba.int64] * argument_count)
    return cast(Callable[..., int], numba.types.ExternalFunction(_linked(name), signature))


def getter(fact: str, result: Any = INT64) -> Any:
    """For compiled code: torch's C getter of a fact about a tensor. It gives 0 if that fails."""
    alias = _linked(f"aoti_torch_get_{fact}")

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        signature = ir.FunctionType(INT32, [INT64, result.as_pointer()])
        function = cgutils.get_or_insert_function(builder.module, signature, alias)
        slot = cgutils.alloca_once_value(builder, result(0))
        builder.call(function, [arguments[0], slot])
        return builder.sext(builder.load(slot), INT64)

    return intrinsic(lambda _, tensor: (numba.int64(numba.int64), generate))
