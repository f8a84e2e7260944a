"""Clip the gradient's norm inside the step, leaving `.grad` as it is."""

import math

from nearone.kernels import eager
from nearone.kernels.program import COEFFICIENT_COUNT
from nearone.optim.plan import Plan, Work
from nearone.optim.programs import norm_task
from nearone.schedules import Settings

_SCALE = Settings._fields.index("gradient_scale")
_TORCH_NORM_OFFSET = 1e-6  # as in torch.nn.utils.clip_grad_norm_


def clip(plan: Plan, work: Work, max_norm: float) -> float:
    """Set the scale that this step gives its gradients, and return their norm before it."""
    square = sum(
        float(fused.norm.run(addresses)[:, COEFFICIENT_COUNT].sum())
        for fused, addresses in work.fused
    )
    # A parameter that is listed twice has one gradient.
    once = {id(plan.parameters[task.position]): (task, gradient) for task, gradient in work.eager}
    for task, gradient in once.values():
        square += float(eager.run(norm_task(task), gradient, Settings())[0, COEFFICIENT_COUNT])
    norm = math.sqrt(square)
    plan.groups.table[:, _SCALE] = min(max_norm / (norm + _TORCH_NORM_OFFSET), 1.0)
    return norm
