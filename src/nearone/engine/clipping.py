"""Clip the gradient's norm inside the step, leaving `.grad` as it is."""

import math
import warnings
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from nearone.engine.observer import Norm, Results
from nearone.engine.sharding import Sharding

_TORCH_NORM_OFFSET = 1e-6  # as in torch.nn.utils.clip_grad_norm_


def total_norm(squares: Results, sharding: Sharding, *, stays_on_gpu: bool) -> Norm:
    """Over all groups and processes, from each parameter's sum of squares."""
    if sharding:
        norm = sharding.sum([(positions, rows[:, 0]) for positions, rows in squares]).sqrt()
        return Norm(norm if stays_on_gpu else norm.item(), squares)
    if stays_on_gpu:
        return Norm(torch.cat([rows[:, 0] for _, rows in squares]).sum().sqrt(), squares)
    # In the parameters' order: a resumed run may have another plan, and must get the same bits.
    by_position = np.zeros(sharding.parameter_count)
    for positions, rows in squares:
        by_position[positions] = (rows.cpu().numpy() if isinstance(rows, Tensor) else rows)[:, 0]
    return Norm(math.sqrt(by_position.sum()), squares)


def gradient_scale(norm: float | Tensor, max_norm: float) -> float | Tensor:
    """What to multiply the gradient by: NaN if the norm is not finite."""
    scale = max_norm / (norm + _TORCH_NORM_OFFSET)
    return (scale.clamp(max=1.0) if isinstance(scale, Tensor) else min(scale, 1.0)) + 0.0 * norm


def warn_of_skips(norms: Iterable[float]) -> None:
    for norm in norms:
        if not math.isfinite(norm):
            message = f"nearone: the gradient's norm was {norm}, so that step was skipped."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
