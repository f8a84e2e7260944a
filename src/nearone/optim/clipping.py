"""Clip the gradient's norm inside the step, leaving `.grad` as it is."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nearone.kernels import eager
from nearone.kernels.eager import XP
from nearone.kernels.program import COEFFICIENT_COUNT
from nearone.optim.plan import Plan, Results, Work
from nearone.optim.programs import norm_task
from nearone.schedules import Settings

_TORCH_NORM_OFFSET = 1e-6  # as in torch.nn.utils.clip_grad_norm_


def gradient_norm(plan: Plan, work: Work) -> float | Tensor:
    """Over all groups and processes. It stays on the card if all of the work is fused there."""
    parts: Results = [
        (fused.positions, fused.norm.run(addresses)) for fused, addresses in work.fused
    ]
    # A parameter that is listed twice has one gradient.
    once = {id(plan.parameters[task.position]): (task, gradient) for task, gradient in work.eager}
    for task, gradient in once.values():
        parts.append((np.array([task.position]), eager.run(norm_task(task), gradient, Settings())))
    squares = [(positions, rows[:, COEFFICIENT_COUNT]) for positions, rows in parts]
    on_one_card = len({fused.card for fused, _ in work.fused}) == 1 and work.fused[0][0].card
    if plan.spread:
        norm = plan.spread.sum(squares).sqrt()
        return norm if on_one_card and not work.eager else norm.item()
    if on_one_card and not work.eager:
        return torch.cat([square for _, square in squares]).sum().sqrt()
    return float(sum(float(square.sum()) for _, square in squares) ** 0.5)


def scale_for(norm: Any, max_norm: float) -> Any:
    """What to multiply the gradient by: NaN if the norm is not finite."""
    return XP.minimum(1.0, max_norm / (norm + _TORCH_NORM_OFFSET)) + 0.0 * norm
