"""Carry out the work of one step."""

import numpy as np
import torch
from torch import Tensor

from nearone.kernels import eager
from nearone.kernels.program import GRADIENT_SCALE, Task
from nearone.optim.plan import Plan, Results, Work
from nearone.rules import Descent


def run(plan: Plan, work: Work, scale: float | Tensor | None) -> Results:
    """`scale` multiplies the gradients. It is a tensor only if the eager tensors are all empty."""
    results: Results = []
    if isinstance(scale, float):
        plan.groups.table[:, GRADIENT_SCALE], scale = scale, None
    for fused in work.fused:
        # Autograd must learn of a write through an address, to refuse a backward on stale weights.
        written = fused.pick(plan.parameters)
        if work.lacks_gradients:
            written = [parameter for parameter in written if parameter.grad is not None]
        torch._C._increment_version(written)
        if fused.card is None and any(plan.groups.tensors):
            plan.groups.read_back()
        rows = fused.step.run() if scale is None else fused.step.run(scale)
        results.append((fused.positions, rows))
    for task, gradient in work.eager:
        method = plan.groups.readings[task.group].method
        settings = plan.groups.settings(task.group, gradient.device)
        if scale is not None:
            settings = settings._replace(gradient_scale=scale)
        if gradient.is_sparse and not _can_skip_zeros(plan, task):
            gradient = gradient.to_dense()
        linear = gradient.is_sparse and isinstance(method.rule, Descent) and _is_unrounded(task)
        row = eager.run(task, gradient, settings, tracked=method.tracked, linear=linear)
        results.append((np.array([task.position]), row))
    return results


def _can_skip_zeros(plan: Plan, task: Task) -> bool:
    method = plan.groups.readings[task.group].method
    return method.rule.ignores_zeros() and method.decay == "none" and not task.program.totals


def _is_unrounded(task: Task) -> bool:
    return {dtype for _, dtype in task.program.dtypes} in ({torch.float32}, {torch.float64})
