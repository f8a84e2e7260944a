"""Every private API of torch's that nearone uses, each with what happens when it is gone.

`tests/test_torch_internals.py` checks what is assumed of them, and takes them away.
"""

import ctypes
import os
import sys
from collections.abc import Callable, Iterable
from functools import cache, wraps
from operator import attrgetter
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.optim import optimizer as _optimizer_module

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def _private(path: str, otherwise: Any = None, root: Any = torch) -> Any:
    try:
        return attrgetter(path)(root)
    except AttributeError:
        return otherwise


# The memory of a tensor. If any of this fails, steps go through torch operations, with a warning.

PAYLOAD_OFFSET = object.__basicsize__
"""A Python tensor holds its at::Tensor straight after the object header."""
IMPL_BYTES = 208
"""The most that torch allows a TensorImpl."""


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__ if os.name == "posix" else "torch_cpu.dll")


def c_function(name: str) -> int:
    """The address of a function of torch's stable C interface."""
    return ctypes.cast(getattr(_library(), name), ctypes.c_void_p).value or 0


@cache
def dtype_code(dtype: torch.dtype) -> int:
    """The number that the C interface has for a dtype."""
    name = str(dtype).removeprefix("torch.")
    return int(ctypes.CFUNCTYPE(ctypes.c_int32)(c_function(f"aoti_torch_dtype_{name}"))())


def dispatch_keys(tensor: Tensor) -> int:
    """One word that tells the kind of device, and flags such as sparse, negated or wrapped."""
    return ctypes.c_int64(torch._C._dispatch_keys(tensor).raw_repr()).value


def impl_address(tensor: Tensor) -> int:
    return int(tensor._cdata)


@cache
def dispatch_keys_offset() -> int:
    """Where a TensorImpl has its `dispatch_keys`. Raises unless `PAYLOAD_OFFSET` is right too."""

    def word(address: int) -> int:
        return ctypes.c_int64.from_address(address).value

    plain = torch.zeros(1, device="cpu")
    capsule = torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(plain)
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    handle = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    if word(handle) == word(id(plain) + PAYLOAD_OFFSET) == impl_address(plain):
        probes = plain, torch._neg_view(plain), plain.to("meta")
        for offset in range(0, IMPL_BYTES, 8):
            if all(word(impl_address(x) + offset) == dispatch_keys(x) for x in probes):
                return offset
    raise RuntimeError(f"the tensors of torch {torch.__version__} have an unknown layout")


_has_storage = _private("_C._has_storage")
_is_zero_tensor = _private("Tensor._is_zerotensor")


def has_real_storage(tensor: Tensor) -> bool:
    """False for torch.func's wrappers and lazy zeros. If gone: always False, so no kernel runs."""
    return bool(
        _has_storage and _is_zero_tensor and _has_storage(tensor) and not _is_zero_tensor(tensor)
    )


increment_versions: Callable[[Iterable[Tensor]], None] = _private(
    "_C._increment_version", torch.autograd.graph.increment_version
)
"""Tell autograd of writes made through addresses. If gone: the public, slower form."""


def version(tensor: Tensor) -> int:
    """How often it has been changed in place. If gone: 0, so such changes go unnoticed."""
    return getattr(tensor, "_version", 0)


@cache
def foreach(name: str) -> Callable[..., Any] | None:
    """torch's multi-tensor form of an operation. If gone: None, and tensors are taken in turn."""
    return getattr(torch, f"_foreach_{name}", None)


def local(tensor: Any) -> Any:
    """This process's part of a DTensor; anything else as it is. If gone: DTensor's `to_local`."""
    if not is_dtensor(tensor):
        return tensor
    part = getattr(tensor, "_local_tensor", None)
    return tensor.detach().to_local() if part is None else part


def is_dtensor(tensor: Any) -> bool:
    return hasattr(type(tensor), "placements")


def is_fsdp1_shard(parameter: Tensor) -> bool:
    """FSDP1 passes its shards off as whole tensors. If its marks are gone: they go unnoticed."""
    return hasattr(parameter, "_is_flat_param") or hasattr(parameter, "_fsdp_flattened")


autograd_node_count: Callable[[], int] = _private("_C._autograd._get_sequence_nr", lambda: 0)
"""How many operations autograd has recorded on this thread. If gone: 0, so a monitor cannot tell
that a forward pass has run, and a loss logged before its backward pass goes to the step before."""

BATCH_NORMS = _private(
    "nn.modules.batchnorm._BatchNorm",
    (torch.nn.BatchNorm1d, torch.nn.BatchNorm2d, torch.nn.BatchNorm3d, torch.nn.SyncBatchNorm),
)
"""Their common base. If gone: torch's own kinds of them."""

_GLOBAL_HOOKS = [
    _private(f"_global_optimizer_{when}_hooks", True, _optimizer_module) for when in ("pre", "post")
]
_profiler = torch.autograd.profiler


def is_profiling() -> bool:
    """If gone: True, so that torch's own slower wrappers run."""
    return getattr(_profiler, "_is_profiler_enabled", True)


def needs_step_wrapper(optimizer: Any) -> bool:
    """Whether a hook or the profiler waits for a step. If gone: True."""
    try:
        own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    except AttributeError:
        return True
    return bool(own or _GLOBAL_HOOKS[0] or _GLOBAL_HOOKS[1] or is_profiling())


_frame_callback = _private("_C._dynamo.eval_frame.get_eval_frame_callback")
_disable_lazily = _private("_disable_dynamo", torch.compiler.disable)


def untraced(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Keep `torch.compile` out of a method. If gone: `torch.compiler.disable`, which is slower."""
    disabled: Callable[_Arguments, _Result] = _disable_lazily(method)
    if _frame_callback is None:
        return disabled

    @wraps(method)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        # The first holds while Dynamo traces this frame, the second if it has passed it over.
        is_watched = is_compiling() or _frame_callback() is not None
        return (disabled if is_watched else method)(*arguments, **keywords)

    return call


def without_dynamo(method: Callable[..., _Result]) -> Callable[..., _Result]:
    """A method of `torch.optim.Optimizer`, less the wrapper that would import `torch._dynamo`.

    That import takes as long as torch's own. If the wrapper changes: the import happens.
    """
    return method if "torch._dynamo" in sys.modules else getattr(method, "__wrapped__", method)


def release_threads() -> bool:
    """End the calling thread's OpenMP workers, which start again on demand. False if that is gone.

    GNU OpenMP would wait for them for ever in a forked child.
    """
    pause, soft = getattr(_library(), "omp_pause_resource_all", None), 1
    return pause is not None and pause(soft) == 0


_onednn_takes_bfloat16 = _private("ops.mkldnn._is_mkldnn_bf16_supported", lambda: False)
_has_avx512_bfloat16 = _private("cpu._is_avx512_bf16_supported", lambda: False)


@cache
def cpu_has_bfloat16_products() -> bool:
    """Whether the CPU's own instructions multiply bf16 matrices. If gone: False, for float32.

    oneDNN also takes bf16 on older AVX-512, where it emulates them.
    """
    is_emulated = torch.backends.cpu.get_cpu_capability() == "AVX512" and not _has_avx512_bfloat16()
    return bool(_onednn_takes_bfloat16()) and not is_emulated
