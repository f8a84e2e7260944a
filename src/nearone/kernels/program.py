"""What a back end is asked to run."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from nearone.kernels.reductions import Reduction
from nearone.rules import xp
from nearone.rules.xp import Value

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
_Emitted = TypeVar("_Emitted")

KERNEL_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
VECTOR_DTYPES = (*KERNEL_DTYPES, torch.int16)
"""Of the state too. A vector of integers is read as 32 bits, and its low 16 are stored."""
SCALE_COLUMN, LR_COLUMN = 0, 1
"""A group's scalars begin with the factor by which clipping scales the gradient, and the rate."""


class KernelError(Exception):
    """A compiled back end cannot be used. No tensor has changed."""

    def __init__(self, back_end: Literal["cpu", "gpu"], reason: str) -> None:
        super().__init__(reason)
        self.back_end = back_end


def working_dtype(dtypes: Sequence[torch.dtype]) -> torch.dtype:
    """Arithmetic is float32 unless a vector is wider."""
    return torch.float64 if torch.float64 in dtypes else torch.float32


@dataclass(frozen=True, eq=False)
class Program:
    """A traced formula for one parameter.

    Its leaves are labelled by index. A "vector" is one of the tensors of `dtypes`, of any shape. A
    "scalar" is a column of the group's numbers, and a "counter" is a float64 that the parameter
    carries from step to step. "position" and "element" index the parameter and the element.
    """

    dtypes: Sequence[torch.dtype]
    """Of each vector, with the gradient first. A complex one counts as its real view."""
    stores: Mapping[int, Value] = field(default_factory=dict)
    """The new values of vectors, already rounded to their dtypes."""
    counters: Sequence[Value] = ()
    """The new value of each counter."""
    reported: Sequence[Value] = ()
    """Scalars with which the parameter's row of results begins."""
    terms: Sequence[tuple[Reduction, Value]] = ()
    """Each is reduced over the elements, to give the rest of that row."""
    keeps_subnormals: bool = False
    """Whether the result would be wrong if subnormal numbers were taken as 0."""

    @cached_property
    def working_dtype(self) -> torch.dtype:
        return working_dtype(self.dtypes)

    @property
    def reductions(self) -> list[Reduction]:
        return [reduction for reduction, _ in self.terms]

    @property
    def idle_row(self) -> list[float]:
        """The results of a parameter that has no gradient."""
        return [math.nan] * len(self.reported) + [x.identity for x in self.reductions]

    @cached_property
    def hoisted(self) -> "Hoisted":
        """The program in two parts, so that a loop over the elements computes no scalar."""
        coefficients = list(self.reported)
        rewritten: dict[int, Value] = {}

        def rewrite(value: Value) -> Value:
            if id(value) in rewritten:
                return rewritten[id(value)]
            new = value
            if value.is_scalar and value.operation != "constant":
                is_flag = value.kind == "bool"
                leaf = Value("coefficient", "float", label=len(coefficients))
                coefficients.append(xp.where(value, 1.0, 0.0) if is_flag else value)
                new = leaf == 1.0 if is_flag else leaf
            elif value.operands:
                new = Value(value.operation, value.kind, tuple(map(rewrite, value.operands)))
            rewritten[id(value)] = new
            return new

        stores = {vector: rewrite(value) for vector, value in self.stores.items()}
        return Hoisted(coefficients, stores, [rewrite(term) for _, term in self.terms])


class Hoisted(NamedTuple):
    coefficients: list[Value]
    """The scalars that are computed once a parameter, in float64. The reported ones come first."""
    stores: dict[int, Value]
    """These and the terms read no scalar but through "coefficient" leaves."""
    terms: list[Value]


TASK = np.dtype(
    [(name, np.int64) for name in ("program", "group", "position", "size", "addresses", "layout")]
)
"""A program's work on one parameter. `program`, `addresses` and `layout` index `TaskTables`."""


class TaskTables(NamedTuple):
    """The tables from which a compiled back end works. They hold no tensor."""

    rows: NDArray[np.void]
    """A `TASK` for each parameter."""
    programs: Sequence[Program]
    addresses: Ints
    """For each task, those of its vectors and then of its counters. A gradient at 0 is absent."""
    layouts: Ints
    """See `layout.loop_layout`. A task whose `layout` is -1 needs none."""
    scalars: Floats
    """A row for each group."""


def replay(
    outputs: Iterable[Value], emitters: Mapping[str, Callable[..., _Emitted]]
) -> list[_Emitted]:
    """Emit what `outputs` need, each operation once, as `emitter(value, *emitted_operands)`."""
    emitted: dict[int, _Emitted] = {}

    def emit(value: Value) -> _Emitted:
        if id(value) not in emitted:
            emitted[id(value)] = emitters[value.operation](value, *map(emit, value.operands))
        return emitted[id(value)]

    return list(map(emit, list(outputs)))


IDENTITIES: Mapping[str, Callable[..., Any]] = {
    "broadcast": lambda _, x: x,
    "straight_through": lambda _, x, __: x,
}
"""Emitters for the operations that mean something only to torch."""
