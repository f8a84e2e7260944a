"""A hash of any Python object's content and code, the same from one process to the next.

Pickle will not do: it names a function without its code, and its bytes depend on which equal
strings happen to be one object.
"""

import hashlib
import marshal
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property
from importlib import metadata
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nearone.trials.pickling import is_mapped, offset

# In an editable install these are hashed as a user's code is. The rest of nearone always goes by
# its version, as optimizers and monitors hold compiled code.
_HASHED_BY_CODE = ("nearone.workloads", "nearone.study")
# What Python and pickle note on a class, some of it only once the class has been used.
_IGNORED_ATTRIBUTES = frozenset(
    {"__dict__", "__weakref__", "__doc__", "__module__", "__slotnames__", "__firstlineno__"}
    | {"__annotations__", "__annotations_cache__", "__annotate_func__", "__dataclass_fields__"}
    | {"_abc_impl"}
)


def content_hash(*values: object, files: bool = False) -> str:
    """With `files`, a string that names a file also adds that file's size and date."""
    hasher = _Hasher(files)
    hasher.add(values)
    return hasher.hash.hexdigest()


class _Hasher:
    def __init__(self, files: bool) -> None:
        self.hash, self._files = hashlib.sha256(), files
        self._seen: dict[int, tuple[int, object]] = {}  # holds each object, so no id is reused
        self._texts: set[str] = set()

    def add(self, value: object) -> None:
        waiting = [value]  # a stack, as references can nest deeper than Python can recurse
        while waiting:
            waiting += reversed(self._visit(waiting.pop()))

    def _visit(self, value: Any) -> tuple[Any, ...]:
        """Hash what the value holds itself, and return what it refers to."""
        kind = type(value)
        if value is None or kind in (bool, int, float, complex, str, bytes, range):
            self._write(kind.__name__, value if kind is bytes else ascii(value).encode())
            if self._files and kind is str and value not in self._texts:
                self._texts.add(value)  # keys and labels repeat in every sample
                self._file(value)
        elif isinstance(value, np.integer | np.float64):  # hashed as the equal Python number
            return (value.item(),)
        elif kind is tuple:
            self._write("tuple", str(len(value)).encode())
            return value  # type: ignore[no-any-return]
        elif kind in (set, frozenset):
            self._write("set", "".join(sorted(map(content_hash, value))).encode())
        elif id(value) in self._seen:
            self._write("again", str(self._seen[id(value)][0]).encode())
        else:
            self._seen[id(value)] = len(self._seen), value
            return (self._parts(value),)
        return ()

    def _write(self, tag: str, content: Any) -> None:
        self.hash.update(f"{tag} {len(content)} ".encode())
        self.hash.update(content)

    def _file(self, path: str | os.PathLike[str]) -> None:
        if os.path.isfile(path):
            status = os.stat(path)
            self.add((status.st_size, status.st_mtime_ns))

    def _parts(self, value: Any) -> tuple[Any, ...]:
        if type(value) is list and value and set(map(type, value)) <= {int, float}:
            self._write("numbers", marshal.dumps(value, 2))  # fast, for a Subset's many indices
            return ()
        if type(value) is list:
            return "list", *value
        if type(value) is dict:
            return "dict", *value.items()
        if isinstance(value, Tensor):
            return self._tensor(value)
        if is_mapped(value):
            self._file(value.filename)
            return str(value.filename), offset(value), value.shape, value.strides, value.dtype.str
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._write("array", np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            return (f"{value.shape} {value.dtype.descr}".encode(),)
        if isinstance(value, os.PathLike):
            return "path", os.fspath(value)
        return _code_parts(value) or _state_parts(value)

    def _tensor(self, tensor: Tensor) -> tuple[Any, ...]:
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            return ("no values",)
        about = str(tensor.dtype), tuple(tensor.shape), tensor.requires_grad
        if tensor.layout != torch.strided:
            entries = tensor.detach().to_sparse().coalesce()
            return *about, entries.indices(), entries.values()
        values = tensor.detach()
        if values.untyped_storage().nbytes() < values.nbytes:  # overlapping, as from `unfold`
            about += (values.stride(), values.storage_offset())  # type: ignore[assignment]
            size = values.untyped_storage().nbytes() // values.itemsize
            values = values.as_strided((size,), (1,), 0)
        flat = values.cpu().resolve_conj().contiguous().as_strided((values.numel(),), (1,))
        self._write("tensor", flat.view(torch.uint8).numpy().data)
        return about


def _code_parts(value: Any) -> tuple[Any, ...] | None:
    """The user's code by what it does, so that a comment changes nothing. Libraries by version."""
    if isinstance(value, ModuleType):
        return "module", value.__name__, _version(value.__name__)
    if isinstance(value, CodeType):
        signature = value.co_argcount, value.co_kwonlyargcount, value.co_varnames
        return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable, signature
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, cached_property):
        return (value.func,)
    if isinstance(value, FunctionType):
        return _function_parts(value)
    if isinstance(value, type):
        if version := _version(value.__module__):
            return value.__module__, value.__qualname__, version
        members = (item for item in vars(value).items() if item[0] not in _IGNORED_ATTRIBUTES)
        return value.__qualname__, value.__bases__, *sorted(members, key=lambda item: item[0])
    return None


def _function_parts(function: FunctionType) -> tuple[Any, ...]:
    captured = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that is not yet assigned
            captured.append(cell.cell_contents)
    # A decorator's wrapper bears the name of the user's function, but has a library's globals.
    home = function.__globals__.get("__name__", "")
    if version := _version(home):
        return home, function.__qualname__, version, *captured
    names = sorted(set(_names(function.__code__)))
    used = _named(function.__globals__, names)
    defaults = function.__defaults__, function.__kwdefaults__
    # Also hash the attributes that it names in the user's own modules, wherever they are imported.
    modules = [*captured, *used.values(), *_named(sys.modules, names).values()]
    reached: dict[str, dict[str, Any]] = {}
    while modules:
        module = modules.pop()
        own = isinstance(module, ModuleType) and not _version(module.__name__)
        if own and module.__name__ not in reached:
            reached[module.__name__] = _named(vars(module), names)
            modules += reached[module.__name__].values()
    return function.__code__, defaults, captured, used, reached, *vars(function).items()


def _named(namespace: Mapping[str, Any], names: list[str]) -> dict[str, Any]:
    return {name: namespace[name] for name in names if name in namespace}


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _state_parts(value: Any) -> tuple[Any, ...]:
    """What pickle would keep of an object, with the code of its class."""
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # a lock or an open file: the exception's type varies
        return type(value), getattr(value, "name", None), getattr(value, "__dict__", None)
    if isinstance(reduced, str):
        return type(value), reduced, getattr(value, "__wrapped__", None)
    return type(value), *(tuple(part) if isinstance(part, Iterator) else part for part in reduced)


@cache
def _version(module: str) -> str | None:
    """The version of the installed library that a module is part of. None for the user's own."""
    package = module.partition(".")[0]
    if package == "nearone" and not module.startswith(_HASHED_BY_CODE):
        return metadata.version("nearone")
    loaded = sys.modules.get(package)
    file = getattr(sys.modules.get(module), "__file__", None) or getattr(loaded, "__file__", None)
    if package in sys.stdlib_module_names and (file or sys.base_prefix).startswith(sys.base_prefix):
        return sys.version
    installed = (*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("purelib"))
    if file is None or not file.startswith(installed):
        return None
    # The date tells a reinstalled package from its predecessor of the same version.
    return f"{getattr(loaded, '__version__', '')} {os.stat(file).st_mtime_ns}"
