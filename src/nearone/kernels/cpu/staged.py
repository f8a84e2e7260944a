"""The compiled loop on a dense copy of a slice, for CPU tensors with odd strides."""

from collections.abc import Collection, Mapping

import numpy as np
import torch
from torch import Tensor

from nearone.kernels.cpu.compile import compile_loop
from nearone.kernels.cpu.driver import CHUNK
from nearone.kernels.layout import is_plain
from nearone.kernels.program import GRADIENT, KERNEL_DTYPES, Program
from nearone.schedules import Coefficients


def takes(vectors: Collection[Tensor]) -> bool:
    return len({vector.shape for vector in vectors}) == 1 and all(
        vector.is_cpu and is_plain(vector) and vector.dtype in KERNEL_DTYPES for vector in vectors
    )


def apply(
    program: Program, vectors: Mapping[str, Tensor], k: Coefficients, position: int, start: int
) -> list[Tensor]:
    """Step some views in place and return their totals, with one value for each chunk."""
    dense = {name: vectors[name].to(dtype).contiguous() for name, dtype in program.dtypes}
    stop = start + dense[GRADIENT].numel()
    # The loop counts from `start`, as the rounding noise must.
    addresses = np.array([x.data_ptr() - start * x.itemsize for x in dense.values()], np.int64)
    coefficients, loop = np.array(k, np.float64), compile_loop(program).ctypes
    chunk = CHUNK if program.totals else stop
    firsts = range(start, stop, chunk)
    totals = np.empty((len(firsts), len(program.totals)))
    for first, row in zip(firsts, totals, strict=True):
        span = position, first, min(first + chunk, stop)
        arguments = addresses.ctypes.data, coefficients.ctypes.data, *span, row.ctypes.data
        packed = np.array(arguments, np.int64)
        loop(packed.ctypes.data)
    for name, stepped in dense.items():
        if name != GRADIENT:
            vectors[name].copy_(stepped)  # onto itself, this only tells autograd of the write
    return list(torch.from_numpy(totals.T))
