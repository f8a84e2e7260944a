"""`gradient_noise`: the paper's σ² and ‖∇f‖ at given weights, with standard errors.

m of the N samples are drawn without replacement and dealt into G groups. With each group's size
n_i and mean gradient g_i, and the overall mean ḡ, these are unbiased:

    S² = Σ n_i ‖g_i - ḡ‖² / (G - 1)      σ² = S² (1 - 1/N)      ‖∇f‖² = ‖ḡ‖² - S² (1/m - 1/N)

The sums are Welford's, so that memory holds a few gradients and not G.
"""

import math
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
import torch
from torch import Tensor, nn

from nearone.torch_internals import BATCH_NORMS
from nearone.workloads.models import copy_of, gradient_of, in_eval_mode
from nearone.workloads.seeding import seeded
from nearone.workloads.workload import Workload, check_count, check_workload, trainable

_GROUPS = 512  # enough for σ² to 6%, even if all the noise lies along one direction
_MIN_SAMPLES, _MIN_GROUPS = 16, 8
_NORMALISED_TOGETHER = 32  # the group size under batch normalisation: a usual batch
_RESOLVED_AT = 2.0  # the standard errors by which ‖∇f‖² must exceed zero
_ROUNDING = 1e-6  # what float32 leaves of gradients that cancel, relative to their size


@dataclass(frozen=True)
class GradientNoise:
    """Estimates, each with its standard error. What is unresolved is None.

    Attributes:
        variance: σ² = E‖g - ∇f‖², for the gradient g of one sample.
        gradient_square: ‖∇f‖². It is unbiased and never clamped, so noise can make it negative.
        exact_gradient: the whole data set was used, so ‖∇f‖ is exact and its error is 0.
    """

    variance: float
    variance_error: float
    gradient_square: float
    gradient_square_error: float
    samples_used: int
    exact_gradient: bool

    @property
    def resolved(self) -> bool:
        """Whether the full gradient stands out from the noise."""
        floor = _RESOLVED_AT * self.gradient_square_error + _ROUNDING**2 * self.variance
        return self.gradient_square > floor

    @property
    def gradient_norm(self) -> float | None:
        """‖∇f‖."""
        return math.sqrt(self.gradient_square) if self.resolved else None

    @property
    def gradient_norm_error(self) -> float | None:
        norm = self.gradient_norm
        return None if norm is None else self.gradient_square_error / (2 * norm)

    @property
    def scale(self) -> float | None:
        """σ² / ‖∇f‖²: the batch size at which a gradient is half noise, at these weights."""
        return self.variance / self.gradient_square if self.resolved else None

    @property
    def scale_error(self) -> float | None:
        if (scale := self.scale) is None:
            return None
        error = math.hypot(self.variance_error, scale * self.gradient_square_error)
        return error / self.gradient_square

    def __str__(self) -> str:
        def line(name: str, value: float | None, error: float | None) -> str:
            if self.exact_gradient and not error:
                return f"{name}: {value:.4g} (exact)"
            return f"{name}: {value:.4g} ± {error:.2g} (estimate)"

        lines = [line("variance σ²", self.variance, self.variance_error)]
        if not self.resolved:
            why = (
                "the full gradient is zero, to rounding"
                if self.exact_gradient
                else f"‖∇f‖² = {self.gradient_square:.2g} ± {self.gradient_square_error:.2g} "
                f"cannot be told from zero with {self.samples_used:,} samples; give more"
            )
            return "\n".join([*lines, f"gradient norm and noise scale: unresolved, as {why}"])
        lines.append(line("gradient norm ‖∇f‖", self.gradient_norm, self.gradient_norm_error))
        lines.append(line("noise scale σ²/‖∇f‖²", self.scale, self.scale_error))
        return "\n".join(lines)


def gradient_noise(
    workload: Workload,
    model: nn.Module,
    *,
    samples: int = 16384,
    seed: int = 0,
    train_mode: bool = False,
) -> GradientNoise:
    """How noisy the training loss's gradient is at the model's weights.

    It works on a copy, so the model, its `.grad` and the random streams stay as they are.

    Args:
        samples: the most to use. With the whole data set, ‖∇f‖ is exact.
        seed: chooses the samples.
        train_mode: count the noise of dropout too. Batch normalisation then ties the samples of
            a group of about 32 together, and σ² is only approximate.
    """
    check_workload(workload)
    check_count("samples", samples, _MIN_SAMPLES)
    check_count("seed", seed, 0)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    size = len(workload.dataset)
    if size < _MIN_SAMPLES:
        raise ValueError(f"The data set has {size} samples; errors need {_MIN_SAMPLES}.")
    used = min(samples, size)
    chosen = torch.from_numpy(np.random.default_rng(seed).choice(size, used, replace=False))
    model = copy_of(model).to(workload.device).train()
    mode = nullcontext() if train_mode else in_eval_mode(model)
    with seeded(seed, workload.device), torch.enable_grad(), mode:
        gradient = _Gradient(workload, model)
        if any(isinstance(m, BATCH_NORMS) and m.training for m in model.modules()):
            population, smallest = math.inf, _NORMALISED_TOGETHER
        elif gradient.is_deterministic(chosen[: workload.eval_batch_size]):
            population, smallest = size, 1
        else:  # with augmentation or dropout, the data set is not all there is to draw from
            population, smallest = math.inf, 2
        count = min(max(used // smallest, _MIN_GROUPS), _GROUPS)
        groups = chosen.tensor_split(max(count, math.ceil(used / workload.eval_batch_size)))
        return _estimate(((len(group), gradient(group)) for group in groups), population)


class _Gradient:
    """The mean gradient of some samples, as one float64 vector that the next call overwrites."""

    def __init__(self, workload: Workload, model: nn.Module) -> None:
        self._workload, self._model = workload, model
        self._fetch, self._parameters = workload.fetcher(), trainable(model)
        device = torch.device(workload.device)
        device = torch.device("cpu") if device.type == "mps" else device  # it has no float64
        self._vector = torch.empty(0, dtype=torch.float64, device=device)

    def __call__(self, indices: Tensor) -> Tensor:
        indices = indices if len(indices) > 1 else self._workload.batch_of_one(indices)
        loss = self._workload.loss_of(self._model, self._fetch(indices))
        parts = gradient_of(loss, self._parameters)
        flat = torch.cat([(_real(part) if part.is_complex() else part).flatten() for part in parts])
        return self._vector.resize_(len(flat)).copy_(flat)

    def is_deterministic(self, indices: Tensor) -> bool:
        first = self(indices).clone()
        return bool((first - self(indices)).norm() <= 1e-4 * first.norm())


def _real(gradient: Tensor) -> Tensor:
    return torch.view_as_real(gradient.resolve_conj())


def _estimate(gradients: Iterable[tuple[int, Tensor]], population: float) -> GradientNoise:
    """From each group's size and mean gradient, which it overwrites to save allocations."""
    variances, projections = [], []
    mean, used = torch.zeros(()), 0
    for size, gradient in gradients:
        mean = mean if used else torch.zeros_like(gradient)
        projection = gradient.dot(mean).item()
        change = gradient.sub_(mean)
        square = change.dot(change).item()
        if not math.isfinite(square):
            raise ValueError(
                "The gradient at these weights is not finite. Measure before the run diverges, "
                "and look for NaN or infinite values in the data."
            )
        if used:
            variances.append(size * used / (size + used) * square)
            projections.append(projection)
        used += size
        mean.add_(change, alpha=size / used)
    groups, variance = len(variances) + 1, fmean(variances)
    # The error of ‖ḡ‖² is twice that of g·ḡ. Only the later groups are used to estimate it,
    # because the running mean that the earlier ones were projected on was still noisy.
    along = stdev(projections[groups // 2 :]) / math.sqrt(groups)
    return GradientNoise(
        variance=variance * (1 - 1 / population),
        variance_error=stdev(variances) * math.sqrt((1 - groups / population) / len(variances)),
        gradient_square=mean.dot(mean).item() - variance * (1 / used - 1 / population),
        gradient_square_error=2 * along * math.sqrt(1 - used / population),
        samples_used=used,
        exact_gradient=used == population,
    )
