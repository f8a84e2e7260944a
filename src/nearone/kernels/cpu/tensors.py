"""Where native code finds the parts of a Python tensor. Each is checked against torch's answer."""

import ctypes
from functools import cache

import torch
from torch import Tensor

from nearone.kernels.cpu.native import symbol

# A Python tensor holds its at::Tensor straight after the object header, which ends with the type.
PAYLOAD_OFFSET = object.__basicsize__
TYPE_WORD = PAYLOAD_OFFSET // 8 - 1
BODY_BYTES = 208  # the most that torch allows a TensorImpl


def dispatch_keys(tensor: Tensor) -> int:
    """One word that tells the kind of device, and flags such as sparse, negated or wrapped."""
    return ctypes.c_int64(torch._C._dispatch_keys(tensor).raw_repr()).value


@cache
def dtype_code(dtype: torch.dtype) -> int:
    name = str(dtype).removeprefix("torch.")
    return int(ctypes.CFUNCTYPE(ctypes.c_int32)(symbol(f"aoti_torch_dtype_{name}"))())


@cache
def keys_offset() -> int:
    """Where the TensorImpl that a payload points to has its `dispatch_keys`."""
    plain = torch.zeros(1, device="cpu")
    capsule = torch._C._aoti.unsafe_alloc_void_ptr_from_tensor(plain)
    unwrap = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    handle = unwrap(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)
    if _word(handle) == _word(id(plain) + PAYLOAD_OFFSET) == plain._cdata:
        probes = plain, torch._neg_view(plain), plain.to("meta")
        for offset in range(0, BODY_BYTES, 8):
            if all(_word(probe._cdata + offset) == dispatch_keys(probe) for probe in probes):
                return offset
    raise RuntimeError(
        f"This release of nearone cannot read the tensors of torch {torch.__version__}. "
        "Upgrade nearone, or use an earlier torch."
    )


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value
