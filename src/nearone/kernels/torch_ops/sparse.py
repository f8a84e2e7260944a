"""Run a program on only the entries that a sparse gradient names."""

import torch

from nearone.kernels.program import Floats, Program
from nearone.kernels.torch_ops.instructions import instructions
from nearone.kernels.torch_ops.run import Operands, Scalars, run


def run_sparse(program: Program, scalars: Scalars, task: Operands) -> Floats:
    """Right only for a program that leaves an element alone when its gradient is 0."""
    gradient, *others = task.vectors
    if _is_one_addition(program, scalars, task):  # repeated entries add up, which saves a sort
        return run(program, scalars, [task])
    gradient = gradient.coalesce()
    entries = tuple(gradient.indices())
    with torch.no_grad():
        gathered = [vector[entries] for vector in others]
        results = run(program, scalars, [task._replace(vectors=[gradient.values(), *gathered])])
        for vector, stepped in zip(others, gathered, strict=True):
            vector[entries] = stepped
    return results


def _is_one_addition(program: Program, scalars: Scalars, task: Operands) -> bool:
    code = instructions(program, fused=True)
    on_host = all(x.is_cpu for x in task.counters) and not any(map(torch.is_tensor, scalars))
    is_real = not task.vectors[0].is_complex()
    return code.takes_lists and code.methods == ["add_scaled"] and on_host and is_real
