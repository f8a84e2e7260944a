"""Clip the gradient's norm inside the step, leaving `.grad` as it is."""

import math
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nearone.kernels import eager
from nearone.kernels.eager import XP
from nearone.kernels.gpu.transfers import Arrivals
from nearone.kernels.program import COEFFICIENT_COUNT
from nearone.optim.plan import Plan, Results, Work
from nearone.optim.programs import norm_task
from nearone.schedules import Settings

_TORCH_NORM_OFFSET = 1e-6  # as in torch.nn.utils.clip_grad_norm_


class Clipper:
    def __init__(self) -> None:
        self.norm: float | Tensor | None = None
        """At the last step, over all groups and processes."""
        self._arrivals = Arrivals()

    def scale(self, plan: Plan, work: Work, max_norm: float) -> Any:
        """What to multiply the gradient by: NaN if the norm is not finite.

        If all of the work is fused on one card it stays there, and the kernels do the skipping.
        """
        norm = self.norm = _norm(plan, work)
        return XP.minimum(1.0, max_norm / (norm + _TORCH_NORM_OFFSET)) + 0.0 * norm

    def warn_of_skips(self) -> None:
        """Of this step's or, for a card, of earlier ones whose norms have arrived."""
        norms = self._arrivals.ask(self.norm) if isinstance(self.norm, Tensor) else [self.norm or 0]
        for norm in norms:
            if not math.isfinite(norm):
                message = f"nearone: the gradient's norm was {norm}, so that step was skipped."
                warnings.warn(message, RuntimeWarning, stacklevel=2)


def _norm(plan: Plan, work: Work) -> float | Tensor:
    parts: Results = [(fused.positions, fused.norm.run()) for fused in work.fused]
    # A parameter that is listed twice has one gradient.
    unfused = {id(plan.parameters[task.position]): (task, g) for task, g in work.eager if g.numel()}
    for task, gradient in unfused.values():
        parts.append((np.array([task.position]), eager.run(norm_task(task), gradient, Settings())))
    squares = [(positions, rows[:, COEFFICIENT_COUNT]) for positions, rows in parts]
    cards = {fused.card for fused in work.fused}
    on_one_card = len(cards) == 1 and None not in cards and not unfused
    if plan.spread:
        norm = plan.spread.sum(squares).sqrt()
        return norm if on_one_card else norm.item()
    if on_one_card:
        return torch.cat([square for _, square in squares]).sum().sqrt()
    # In the parameters' order: a resumed run may have another plan, and must get the same bits.
    by_position = np.zeros(len(plan.parameters))
    for positions, square in squares:
        by_position[positions] = square.cpu().numpy() if isinstance(square, Tensor) else square
    return math.sqrt(by_position.sum())


def mark_skipped(work: Work) -> None:
    """Put NaN in the first total of each tensor on a card whose gradient's square is not finite.

    A monitor hears of the skip in no other way, since the host does not know of it.
    """
    for fused in work.fused:
        first_total = fused.step.results[:, COEFFICIENT_COUNT]
        first_total += 0.0 * fused.norm.results[:, COEFFICIENT_COUNT]
