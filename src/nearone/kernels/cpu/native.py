"""Addresses and C calls, for code that Numba compiles."""

import ctypes
import os
from collections.abc import Callable
from functools import cache
from typing import Any

import numba
import torch
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

INT32, INT64 = ir.IntType(32), ir.IntType(64)


@intrinsic  # type: ignore[untyped-decorator]
def at(_: Any, address: Any, kind: Any) -> Any:
    """The record at an address or, for a kind of number, a pointer to index."""
    pointer = kind.instance_type
    if not isinstance(pointer, numba.types.Record):
        pointer = numba.types.CPointer(pointer)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(numba.int64, kind), generate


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


@cache
def compiled(function: Callable[..., None]) -> Any:
    """A function of int64 arguments as a C function. It must not raise: nothing would hear it."""
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    return numba.cfunc(signature, error_model="numpy", _nrt=False)(function)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def torch_function(name: str) -> int:
    """The address of a function of torch's stable C interface."""
    library = ctypes.CDLL(torch._C.__file__ if os.name == "posix" else "torch_cpu.dll")
    return address_of(getattr(library, name))
