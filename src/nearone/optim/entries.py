"""The optimizer's parameters in order, and what must hold before one is stepped."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nearone.kernels import layout
from nearone.kernels.program import KERNEL_DTYPES
from nearone.optim.groups import Group
from nearone.optim.shards import local


class Entry(NamedTuple):
    parameter: Tensor
    position: int
    group: int
    name: str


def entries_of(groups: Sequence[Group]) -> Iterator[Entry]:
    position = 0
    for index, group in enumerate(groups):
        names = group.get("param_names", ())
        named = len(names) == len(group["params"])
        for place, parameter in enumerate(group["params"]):
            name = names[place] if named else f"parameter {place} of group {index}"
            yield Entry(parameter, position, index, name)
            position += 1


def check_entry(entry: Entry, *, takes_sparse: bool) -> None:
    """Raise if the parameter cannot take a step with the gradient it has."""
    parameter, name = entry.parameter, entry.name
    gradient = parameter if parameter.grad is None else parameter.grad
    if gradient.layout != torch.strided and not (takes_sparse and gradient.is_sparse):
        raise RuntimeError(
            f"This optimizer does not support sparse gradients, and {name} has one. "
            "Use sparse=False, or nearone.SGD, nearone.Adagrad or torch.optim.SparseAdam."
        )
    mine, its = ((tuple(t.shape), t.device, t.is_complex()) for t in (parameter, gradient))
    if mine != its:
        raise RuntimeError(
            f"{name} is {mine[0]} {parameter.dtype} on {mine[1]}, but its gradient is {its[0]} "
            f"{gradient.dtype} on {its[1]}. Run the backward pass again."
        )
    if parameter.dtype.to_real() not in KERNEL_DTYPES or parameter.layout != torch.strided:
        raise TypeError(
            f"Cannot train {name}, which is {parameter.dtype} and {parameter.layout}. "
            "Use a dense tensor of 16, 32 or 64-bit floats."
        )
    if layout.repeats_elements(local(parameter)) or parameter.is_conj():
        raise RuntimeError(f"{name} is an expanded or conjugated view. Train a clone of it.")
    if not (layout.has_its_memory(local(parameter)) and layout.has_its_memory(local(gradient))):
        raise RuntimeError(f"The memory of {name} or its gradient is freed. Restore it first.")
