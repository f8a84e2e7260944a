"""Carry out the work of one step."""

import numpy as np
import torch
from torch import Tensor

from nearone.kernels import eager
from nearone.kernels.program import GRADIENT_SCALE, Task
from nearone.optim.plan import Plan, Results, Work


def run(plan: Plan, work: Work, scale: float | Tensor | None) -> Results:
    """`scale` multiplies the gradients. It is a tensor only if all of the work is on its card."""
    results: Results = []
    if isinstance(scale, float):
        plan.groups.table[:, GRADIENT_SCALE], scale = scale, None
    for fused, addresses in work.fused:
        # Autograd must learn of a write through an address, to refuse a backward on stale weights.
        written = fused.pick(plan.parameters)
        if 0 in addresses:
            written = [p for p, address in zip(written, addresses, strict=True) if address]
        torch._C._increment_version(written)
        if fused.card is None and any(plan.groups.tensors):
            plan.groups.read_back()
        rows = fused.step.run(addresses) if scale is None else fused.step.run(addresses, scale)
        results.append((fused.positions, rows))
    for task, gradient in work.eager:
        method = plan.groups.readings[task.group].method
        settings = plan.groups.settings(task.group, gradient.device)
        if gradient.is_sparse and not _can_skip_zeros(plan, task):
            gradient = gradient.to_dense()
        row = eager.run(task, gradient, settings, tracked=method.tracked)
        results.append((np.array([task.position]), row))
    return results


def _can_skip_zeros(plan: Plan, task: Task) -> bool:
    method = plan.groups.readings[task.group].method
    return method.rule.ignores_zeros() and method.decay == "none" and not task.program.totals
