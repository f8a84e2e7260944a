"""What a back end is asked to run."""

from collections.abc import Hashable, Mapping
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from nearone.arrays import Array, Namespace
from nearone.schedules import Coefficients, Schedule, Settings

Reduction = Literal["sum", "max", "min"]
Totals = Mapping[str, Reduction]
Floats = NDArray[np.float64]
Dtypes = tuple[tuple[str, torch.dtype], ...]

GRADIENT = "gradient"
EMPTY_TOTAL: Mapping[Reduction, float] = {"sum": 0.0, "max": -torch.inf, "min": torch.inf}
REDUCE: Mapping[Reduction, np.ufunc] = {"sum": np.add, "max": np.fmax, "min": np.fmin}
KERNEL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
GRADIENT_SCALE = Settings._fields.index("gradient_scale")
COEFFICIENT_COUNT = len(Coefficients._fields)


class Site(NamedTuple):
    """Where an element is, as integers: the source of its rounding noise."""

    tensor: Array
    element: Array


class Program(Hashable, Protocol):
    """Elementwise work on a gradient and its companions. Equal programs share a compiled kernel."""

    @property
    def dtypes(self) -> Dtypes:
        """The name and the real dtype of each vector, with the gradient first."""

    @property
    def totals(self) -> Totals:
        """The terms that are reduced over each tensor."""

    @property
    def schedule(self) -> Schedule: ...

    def apply(
        self, xp: Namespace, vectors: Mapping[str, Array], k: Coefficients, site: Site
    ) -> tuple[dict[str, Array], dict[str, Array]]:
        """The vectors to store, already rounded to their dtypes, and the terms of the totals."""


class Task(NamedTuple):
    """A program's work on one parameter. The gradient is given at each step."""

    program: Program
    vectors: Mapping[str, torch.Tensor]
    counters: Mapping[str, torch.Tensor]
    group: int
    position: int


def working_dtype(dtypes: Dtypes) -> torch.dtype:
    """Arithmetic is float32 unless a vector is wider."""
    return torch.float64 if any(dtype == torch.float64 for _, dtype in dtypes) else torch.float32


def real_view(tensor: torch.Tensor) -> torch.Tensor:
    """A complex tensor is stepped as its real and imaginary parts."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def idle_row(totals: Totals) -> list[float]:
    """A task's results are its coefficients and then its totals. These are for no gradient."""
    return [torch.nan] * COEFFICIENT_COUNT + [EMPTY_TOTAL[kind] for kind in totals.values()]
