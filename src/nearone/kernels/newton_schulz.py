"""Orthogonalize a batch of matrices with torch's matrix products.

An iteration is X ← (a + b A + c A²) X, where A = X Xᵀ is the Gram matrix of the shorter side. For a
long X it is cheaper to iterate on A, and to multiply X once by the product of the polynomials.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from nearone.rules.muon import Orthogonalization, Quintic
from nearone.torch_internals import cpu_has_bfloat16_products

# Iterations on A do not see its rounding errors, and multiply them by the square of their gain at
# 0. So A is computed afresh before that gain passes these limits.
_MOST_GAIN = {torch.bfloat16: 16.0, torch.float32: 1e3, torch.float64: 1e3}
_LONG = 1.5  # the ratio of the sides above which iterating on A takes fewer operations
_LEAST_BFLOAT16_WORK = 2**20  # multiplications in a product; below it, oneDNN's set-up dominates
_LEAST_BFLOAT16_SIDE = 16
_SHORTEST_ROW = 0.01  # over the usual length. A unit that has no gradient must stay where it is.


def fastest_dtype(batch: Tensor) -> torch.dtype:
    """For the products of these matrices. float64 stays as it is."""
    if batch.dtype == torch.float64:
        return torch.float64
    if batch.is_cpu:
        short, long = sorted(batch.shape[1:])
        work = len(batch) * short * short * math.sqrt(short * long)
        is_large = work >= _LEAST_BFLOAT16_WORK and short >= _LEAST_BFLOAT16_SIDE
        is_native = is_large and cpu_has_bfloat16_products()
    else:
        is_native = _has_bfloat16_products(batch.device)
    return torch.bfloat16 if is_native else torch.float32


@cache
def _has_bfloat16_products(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device)[0] >= 8


def orthogonalize(batch: Tensor, settings: Orthogonalization) -> Tensor:
    """Muon's directions, scaled, in the dtype of `batch`, which may be overwritten."""
    rows, columns = batch.shape[1:]
    is_tall, gram = rows > columns, None
    eps = max(settings.eps, torch.finfo(batch.dtype).tiny)
    if settings.norm == "frobenius":
        x = batch.div_(_norms(batch).clamp_(min=eps))
    else:
        gram = _gram(batch, is_tall)
        square = _norms(gram).clamp_(min=eps * eps)
        gram.div_(square)
        x = batch.div_(square.sqrt_())

    is_long = max(rows, columns) > _LONG * min(rows, columns)
    for run in _runs(settings.quintics, _most_gain(batch) if is_long else 0.0):
        x, gram = _iterate(x, _gram(x, is_tall) if gram is None else gram, run, is_tall), None

    if settings.scaling == "rows":
        shortest = _SHORTEST_ROW * math.sqrt(min(1, columns / rows))
        lengths = torch.linalg.vector_norm(x, dim=2, keepdim=True).clamp_(min=shortest)
        return x.mul_(lengths.reciprocal_().mul_(settings.factor(rows, columns)))
    factor = settings.factor(rows, columns)
    return x if factor == 1 else x.mul_(factor)


def _norms(batch: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(batch, dim=(1, 2), keepdim=True)
    return norms


def _gram(x: Tensor, is_tall: bool) -> Tensor:
    return torch.bmm(x.mT, x) if is_tall else torch.bmm(x, x.mT)


def _most_gain(batch: Tensor) -> float:
    """`set_float32_matmul_precision` can take digits from float32's products."""
    library: Any = torch.backends.mkldnn if batch.is_cpu else torch.backends.cuda
    is_rounded = batch.dtype == torch.float32 and library.matmul.fp32_precision in ("tf32", "bf16")
    return _MOST_GAIN[torch.bfloat16 if is_rounded else batch.dtype]


def _runs(quintics: Sequence[Quintic], most_gain: float) -> Iterator[list[Quintic]]:
    """The iterations that share a Gram matrix."""
    run: list[Quintic] = []
    for quintic in quintics:
        if run and abs(math.prod(a for a, _, _ in (*run, quintic))) >= most_gain:
            yield run
            run = []
        run.append(quintic)
    if run:
        yield run


def _iterate(x: Tensor, gram: Tensor, run: Sequence[Quintic], is_tall: bool) -> Tensor:
    if len(run) == 1:  # a + b A + c A² is not formed, as bf16 would round its diagonal
        a, b, c = run[0]
        rest = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        return torch.baddbmm(x, x, rest, beta=a) if is_tall else torch.baddbmm(x, rest, x, beta=a)
    product = last = _polynomial(gram, run[0])
    for quintic in run[1:]:
        gram = torch.bmm(torch.bmm(last, gram), last)
        last = _polynomial(gram, quintic)
        product = torch.bmm(last, product)
    return torch.bmm(x, product.mT) if is_tall else torch.bmm(product, x)


def _polynomial(gram: Tensor, quintic: Quintic) -> Tensor:
    a, b, c = quintic
    result = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    result.diagonal(0, 1, 2).add_(a)
    return result
