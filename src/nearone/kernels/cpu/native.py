"""Write native functions in Python. Calling a `Function`'s methods emits LLVM IR, and runs nothing.

Every value is an `Int` of 64 bits, addresses included. `x[i]` is the i-th such word at address x.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

INT32, INT64, POINTER = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
WORD, CACHE_LINE = 8, 64


def _arithmetic(instruction: str) -> Callable[["Int", "Int | int"], "Int"]:
    return lambda a, b: Int(a.builder, getattr(a.builder, instruction)(a.ir, as_ir(b)))


def _comparison(symbol: str) -> Callable[["Int", Any], Any]:
    def method(a: "Int", b: "Int | int") -> "Int":
        return Int(a.builder, a.builder.zext(a.builder.icmp_signed(symbol, a.ir, as_ir(b)), INT64))

    return method


class Int:
    """Comparisons give 0 or 1, to combine with & and |. Both sides are always evaluated."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder, self._value = builder, value

    @property
    def ir(self) -> Any:
        return self._value

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __floordiv__, __mod__ = _arithmetic("sub"), _arithmetic("udiv"), _arithmetic("urem")
    __and__, __or__ = _arithmetic("and_"), _arithmetic("or_")
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))

    def __bool__(self) -> bool:
        raise TypeError("This value is not known until the code runs; use Function.if_.")

    def pointer(self, element: Any = INT64) -> Any:
        return self.builder.inttoptr(self.ir, element.as_pointer())

    def __getitem__(self, index: "Int | int") -> "Int":
        return Int(self.builder, self.builder.load((self + WORD * index).pointer()))

    def __setitem__(self, index: "Int | int", value: "Int | int") -> None:
        self.builder.store(as_ir(value), (self + WORD * index).pointer())


class Variable(Int):
    """An `Int` that can be `set`. Each use reads its value at that point."""

    @property
    def ir(self) -> Any:
        return self.builder.load(self._value)

    @property
    def address(self) -> Int:
        return Int(self.builder, self.builder.ptrtoint(self._value, INT64))

    def set(self, value: Int | int) -> None:
        self.builder.store(as_ir(value), self._value)


def as_ir(x: Int | int) -> Any:
    return x.ir if isinstance(x, Int) else INT64(x)


def struct(*fields: str) -> np.dtype[np.void]:
    """A record of int64 fields, for NumPy to fill and a `Struct` to read."""
    return np.dtype([(name, np.int64) for name in fields])


class Struct:
    """The `index`-th record at an address, with its fields as attributes."""

    def __init__(self, dtype: np.dtype[np.void], address: Int, index: Int | int = 0) -> None:
        vars(self).update(_fields=dtype.names, _address=address + dtype.itemsize * index)

    def __getattr__(self, name: str) -> Int:
        address: Int = self._address
        return address[vars(self)["_fields"].index(name)]

    def __setattr__(self, name: str, value: Int | int) -> None:
        self._address[vars(self)["_fields"].index(name)] = value


class Function:
    """A C function that takes and returns int64. `jit.compile_functions` makes these."""

    def __init__(self, module: Any, name: str, argument_count: int) -> None:
        function = ir.Function(module, ir.FunctionType(INT64, [INT64] * argument_count), name)
        self.builder = ir.IRBuilder(function.append_basic_block())
        self._entry = self.builder.block
        self.arguments = [Int(self.builder, argument) for argument in function.args]

    def allocate(self, value: Any) -> Any:
        """A place on the stack, set to an IR value. It is made once, even if this is in a loop."""
        with self.builder.goto_block(self._entry):
            place = self.builder.alloca(value.type)
        self.builder.store(value, place)
        return place

    def variable(self, value: Int | int = 0) -> Variable:
        return Variable(self.builder, self.allocate(as_ir(value)))

    def _holds(self, condition: Int) -> Any:
        return self.builder.icmp_signed("!=", condition.ir, INT64(0))

    def where(self, condition: Int, chosen: Int | int, otherwise: Int | int) -> Int:
        choice = self.builder.select(self._holds(condition), as_ir(chosen), as_ir(otherwise))
        return Int(self.builder, choice)

    def minimum(self, a: Int, b: Int | int) -> Int:
        return self.where(a < b, a, b)

    def if_(self, condition: Int) -> Any:
        return self.builder.if_then(self._holds(condition))

    @contextmanager
    def while_(self, condition: Callable[[], Int]) -> Iterator[None]:
        test, body, end = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(test)
        self.builder.position_at_end(test)
        self.builder.cbranch(self._holds(condition()), body, end)
        self.builder.position_at_end(body)
        yield
        self.builder.branch(test)
        self.builder.position_at_end(end)

    @contextmanager
    def range(self, start: Int | int, stop: Int | int, step: int = 1) -> Iterator[Int]:
        index = self.variable(start)
        with self.while_(lambda: index < stop):
            yield index
            index.set(index + step)

    def return_(self, value: Int | int = 0) -> None:
        self.builder.ret(as_ir(value))

    def return_if(self, condition: Int, value: Int | int) -> None:
        with self.if_(condition):
            self.return_(value)

    def call(self, address: Int | int, *arguments: Int | int) -> Int:
        """Call the C function at an address. Use the result only if it is 64 bits wide."""
        signature = ir.FunctionType(INT64, [INT64] * len(arguments))
        callee = self.builder.inttoptr(as_ir(address), signature.as_pointer())
        return Int(self.builder, self.builder.call(callee, list(map(as_ir, arguments))))

    def call_named(self, name: str, result: Any, *arguments: Any) -> Any:
        """Call one of LLVM's intrinsics, or a function of the C library, on IR values."""
        signature = ir.FunctionType(result, [argument.type for argument in arguments])
        module = self.builder.module
        callee = module.globals.get(name) or ir.Function(module, signature, name)
        return self.builder.call(callee, arguments)

    def prefetch(self, address: Int) -> None:
        """Ask for a cache line. This never faults, so the address may be anything."""
        to_read, all_cache_levels, as_data = INT32(0), INT32(3), INT32(1)
        place = address.pointer(POINTER.pointee)
        self.call_named(
            "llvm.prefetch.p0", ir.VoidType(), place, to_read, all_cache_levels, as_data
        )
