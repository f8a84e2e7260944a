"""The back end for whatever the fused ones cannot take: tensor by tensor, in torch operations."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nearone.kernels.cpu import staged
from nearone.kernels.layout import is_plain
from nearone.kernels.program import (
    GRADIENT,
    Floats,
    Program,
    Site,
    Task,
    idle_row,
    real_view,
    working_dtype,
)
from nearone.schedules import Coefficients, Settings

# A formula holds about a dozen temporaries, so a large tensor is stepped a slice at a time.
# On the CPU the slice is small enough for them to stay in cache.
_CPU_SLICE, _DEVICE_SLICE = 2**17, 2**24
TORCH_REDUCE: Mapping[str, Callable[[Tensor], Tensor]] = {
    "sum": torch.sum,
    "max": torch.amax,
    "min": torch.amin,
}


def _unary(on_tensor: Callable[[Tensor], Tensor], on_float: Callable[[float], float]) -> Any:
    return lambda _, x: on_tensor(x) if isinstance(x, Tensor) else on_float(x)


class TorchNamespace:
    """The `Namespace` of tensors. Floats stay floats, as that is many times faster."""

    sqrt = _unary(torch.sqrt, math.sqrt)
    expm1 = _unary(torch.expm1, math.expm1)
    log1p = _unary(torch.log1p, lambda x: math.log1p(x) if x > -1 else -math.inf)
    floor = _unary(torch.floor, math.floor)

    def where(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        if isinstance(condition, Tensor):
            return torch.where(condition, chosen, otherwise)
        return chosen if condition else otherwise

    def maximum(self, a: Any, b: Any) -> Any:
        return self.where(a > b, a, b)

    def minimum(self, a: Any, b: Any) -> Any:
        return self.where(a < b, a, b)

    def power(self, base: Any, exponent: Any) -> Any:
        return base**exponent

    def capped(self, x: Tensor) -> Tensor:
        return x.clamp(max=torch.finfo(x.dtype).max)

    def integer(self, x: Any) -> Tensor:
        return torch.as_tensor(x).to(torch.int32)

    def to_bits(self, x: Tensor) -> Tensor:
        return x.detach().float().view(torch.int32)

    def from_bits(self, bits: Tensor) -> Tensor:
        return bits.view(torch.float32)

    def stand_in(self, rounded: Tensor, exact: Tensor) -> Tensor:
        rounded = rounded.to(exact.dtype)
        return exact + (rounded - exact).detach() if exact.requires_grad else rounded


XP = TorchNamespace()


def run(
    task: Task, gradient: Tensor, settings: Settings, *, tracked: bool = False, linear: bool = False
) -> Floats:
    """Do one task and return its one row of results. Autograd follows a `tracked` step.

    A `linear` task adds a multiple of a sparse gradient to its one vector, and rounds nothing.
    """
    program = task.program
    counters = {name: _host_value(counter) for name, counter in task.counters.items()}
    k, counters = program.schedule.advance(XP, settings, counters or {"step": 0.0})
    with torch.set_grad_enabled(tracked):
        if linear and not any(map(torch.is_tensor, k)):
            parts = [_add_sparse(task, gradient, k)]
        elif gradient.is_sparse:
            parts = [_apply_sparse(task, gradient, k)]
        else:
            vectors = {GRADIENT: gradient.resolve_conj(), **task.vectors}
            vectors = {name: real_view(vector) for name, vector in vectors.items()}
            parts = [
                _apply(program, part, k, task.position, start)
                for start, part in ([(0, vectors)] if tracked else slices(vectors))
            ]
    with torch.no_grad():
        for name, counter in task.counters.items():
            # A NaN scale is a skip that only the card knows of.
            counter.fill_(XP.where(k.gradient_scale == k.gradient_scale, counters[name], counter))
        return _results(program, k, [part for part in parts if part])


def _host_value(counter: Tensor) -> float | Tensor:
    return counter.item() if counter.is_cpu else counter


def slices(vectors: dict[str, Tensor], start: int = 0) -> Iterator[tuple[int, dict[str, Tensor]]]:
    """Matching views of all the vectors, each with the index of its first element."""
    whole = next(iter(vectors.values()))
    limit = _CPU_SLICE if whole.is_cpu else _DEVICE_SLICE
    if whole.numel() <= limit or not all(map(is_plain, vectors.values())):
        yield start, vectors
        return
    row_size = whole.numel() // len(whole)
    rows = max(limit // row_size, 1)
    for first in range(0, len(whole), rows):
        cut = first if rows == 1 else slice(first, first + rows)
        yield from slices({n: v[cut] for n, v in vectors.items()}, start + first * row_size)


def _apply(
    program: Program, vectors: Mapping[str, Tensor], k: Coefficients, position: int, start: int
) -> list[Tensor]:
    """Step some views in place and return their totals."""
    gradient, dtype = vectors[GRADIENT], working_dtype(program.dtypes)
    if gradient.numel() == 0:
        return []
    if not torch.is_grad_enabled() and staged.takes(vectors.values()):
        chunks = staged.apply(program, vectors, k, position, start)
        return [TORCH_REDUCE[r](x) for r, x in zip(program.totals.values(), chunks, strict=True)]
    # Autograd keeps the values it was given, so it gets copies that the stores leave alone.
    loaded = {n: v.to(dtype, copy=torch.is_grad_enabled()) for n, v in vectors.items()}
    element = None
    if any(vector.element_size() == 2 for vector in vectors.values()):
        element = torch.arange(gradient.numel(), dtype=torch.int32, device=gradient.device)
        element = element.view(gradient.shape) + np.int64(start).astype(np.int32).item()
    stores, terms = program.apply(XP, loaded, k, Site(XP.integer(position), element))
    totals = [
        TORCH_REDUCE[kind](
            torch.as_tensor(terms[name], dtype=dtype, device=gradient.device).detach()
        )
        for name, kind in program.totals.items()
    ]
    for name, value in stores.items():
        vectors[name].copy_(value)
    return totals


def _apply_sparse(task: Task, gradient: Tensor, k: Coefficients) -> list[Tensor]:
    """Step only the entries that a sparse gradient names."""
    gradient = gradient.coalesce()
    entries = tuple(gradient.indices())
    gathered = {name: vector[entries] for name, vector in task.vectors.items()}
    views = {n: real_view(v) for n, v in {GRADIENT: gradient.values(), **gathered}.items()}
    totals = _apply(task.program, views, k, task.position, 0)
    for name, vector in task.vectors.items():
        vector[entries] = gathered[name]
    return totals


def _add_sparse(task: Task, gradient: Tensor, k: Coefficients) -> list[Tensor]:
    """Repeated entries add up by themselves, which saves sorting them."""
    ((name, vector),) = task.vectors.items()
    unit_step, _ = task.program.apply(XP, {GRADIENT: 1.0, name: 0.0}, k, Site(None, None))
    vector.add_(gradient, alpha=unit_step[name])
    return []


def _results(program: Program, k: Coefficients, parts: list[list[Tensor]]) -> Floats:
    row = idle_row(program.totals)
    if program.totals:
        row[: len(k)] = map(float, k)
    if parts:
        columns = torch.stack([torch.stack(part) for part in parts]).cpu().double().T
        kinds = program.totals.values()
        row[len(k) :] = [
            TORCH_REDUCE[kind](x).item() for kind, x in zip(kinds, columns, strict=True)
        ]
    return np.array([row])
