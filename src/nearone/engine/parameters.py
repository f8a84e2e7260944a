"""The optimizer's parameters in order, and what must hold before one is stepped."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nearone.engine.groups import Group
from nearone.kernels import layout
from nearone.kernels.program import KERNEL_DTYPES
from nearone.torch_internals import local


class ParameterInfo(NamedTuple):
    parameter: Tensor
    position: int
    """Its index among all of the optimizer's parameters."""
    group: int
    name: str


def parameters_of(groups: Sequence[Group]) -> Iterator[ParameterInfo]:
    position = 0
    for index, group in enumerate(groups):
        names = group.get("param_names", ())
        named = len(names) == len(group["params"])
        for place, parameter in enumerate(group["params"]):
            name = names[place] if named else f"parameter {place} of group {index}"
            yield ParameterInfo(parameter, position, index, name)
            position += 1


def check_parameter(info: ParameterInfo, gradient: Tensor, *, takes_sparse: bool) -> None:
    """Raise if the parameter cannot take a step with this process's part of its gradient."""
    parameter, name = info.parameter, info.name
    if gradient.layout != torch.strided and not (takes_sparse and gradient.is_sparse):
        raise RuntimeError(
            f"This optimizer does not support sparse gradients, and {name} has one. "
            "Use sparse=False, or nearone.SGD, nearone.Adagrad or torch.optim.SparseAdam."
        )
    weights = local(parameter)
    mine, its = ((tuple(t.shape), t.device, t.is_complex()) for t in (weights, gradient))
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
    if parameter.is_conj() or (
        layout.is_plain(weights) and layout.geometry(weights).repeats_elements
    ):
        raise RuntimeError(f"{name} is an expanded or conjugated view. Train a clone of it.")
    if not (layout.has_its_memory(weights) and layout.has_its_memory(gradient)):
        raise RuntimeError(f"The memory of {name} or its gradient is freed. Restore it first.")
