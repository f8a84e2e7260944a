"""Turn `Function`s into machine code in this process.

Nothing is cached on disk: all that a first step needs compiles in about a tenth of a second.
"""

import ctypes
import os
import platform
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from llvmlite import binding, ir

from nearone.kernels.cpu.native import Function

IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_METH_O = 8  # a method of one argument

_libraries: list[Any] = []
"""Machine code is unloaded when its library is collected, so all of them are kept."""
_lock = threading.Lock()
if hasattr(os, "register_at_fork"):  # a child must not inherit LLVM in the middle of its work
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )


@cache
def cpu() -> tuple[str, str]:
    """LLVM's name for this CPU, and its features. `ATEN_CPU_CAPABILITY` limits them as in torch."""
    level = {"DEFAULT": "x86-64", "AVX2": "x86-64-v3"}.get(torch.backends.cpu.get_cpu_capability())
    if IS_X86 and level and "ATEN_CPU_CAPABILITY" in os.environ:
        return level, "+f16c" * (level != "x86-64")
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


@cache
def _compiler() -> tuple[Any, Any]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    target = binding.Target.from_triple(binding.get_process_triple())
    machine = target.create_target_machine(*cpu(), opt=2, codemodel="jitdefault", jit=True)
    # Unlike the older MCJIT, this linker raises for a missing symbol and does not abort.
    return machine, binding.create_lljit_compiler(suppress_errors=True)


def compile_functions(*bodies: Callable[..., None]) -> list[int]:
    """The address of a C function for each `body(function, *arguments)`."""
    module, names = ir.Module(), [f"nearone{body.__name__}" for body in bodies]
    for name, body in zip(names, bodies, strict=True):
        function = Function(module, name, body.__code__.co_argcount - 1)
        body(function, *function.arguments)
        if not function.builder.block.is_terminated:
            function.return_()
    with _lock:
        machine, linker = _compiler()
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        parsed = binding.parse_assembly(str(module))
        tuning = binding.create_pipeline_tuning_options(speed_level=1)
        tuning.loop_vectorization = tuning.loop_unrolling = False  # the vectors are explicit
        passes = binding.create_pass_builder(machine, tuning)
        passes.getModulePassManager().run(parsed, passes)
        library = binding.JITLibraryBuilder().add_object_img(machine.emit_object(parsed))
        for name in names:
            library.export_symbol(name)
        _libraries.append(library.add_current_process().link(linker, str(len(_libraries))))
        return [_libraries[-1][name] for name in names]


def python_function(name: str) -> int:
    """The address of a function of Python's stable C interface."""
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


class _MethodDefinition(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@cache
def _definition(function: int) -> _MethodDefinition:
    definition = _MethodDefinition(b"nearone_native", function, _METH_O)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # methods read it even at shutdown
    return definition


_new_method = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def as_method(function: int, first: object) -> Callable[[Any], Any]:
    """A C function of two Python objects as a method of `first`. It holds the GIL.

    It must return a new reference. A call takes a tenth of the time of one through ctypes.
    """
    return _new_method(ctypes.addressof(_definition(function)), first, None)  # type: ignore[no-any-return]
