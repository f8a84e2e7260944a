"""`gradient_noise`: the paper's σ² and ‖∇f‖ at given weights, with standard errors.

m of the N samples are drawn without replacement and dealt into G groups. With each group's size
n_i and mean gradient g_i, and the overall mean ḡ, these are unbiased:

    S² = Σ n_i ‖g_i - ḡ‖² / (G - 1)      σ² = S² (1 - 1/N)      ‖∇f‖² = ‖ḡ‖² - S² (1/m - 1/N)

The sums are Welford's, so that memory holds a few gradients and not G.
"""

import copy
import math
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean, stdev

import numpy as np
import torch
from torch import Tensor, nn

from nearone.workloads.randomness import seeded
from nearone.workloads.workload import Workload, check_count, gradient_of

_GROUPS = 512  # enough for σ² to 6%, even if all the noise lies along one direction
_FEWEST_SAMPLES = 16
_RESOLVED_AT = 2.0  # standard errors above zero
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
        spread = math.hypot(self.variance_error, scale * self.gradient_square_error)
        return spread / self.gradient_square

    def __str__(self) -> str:
        lines = [f"variance σ²: {self.variance:.4g} ± {self.variance_error:.2g} (estimate)"]
        if not self.resolved:
            why = (
                "the full gradient is zero, to rounding"
                if self.exact_gradient
                else f"‖∇f‖² = {self.gradient_square:.2g} ± {self.gradient_square_error:.2g} "
                f"cannot be told from zero with {self.samples_used:,} samples; give more"
            )
            return "\n".join([*lines, f"gradient norm and noise scale: unresolved, as {why}"])
        error = "(exact)" if self.exact_gradient else f"± {self.gradient_norm_error:.2g} (estimate)"
        lines.append(f"gradient norm ‖∇f‖: {self.gradient_norm:.4g} {error}")
        lines.append(f"noise scale σ²/‖∇f‖²: {self.scale:.4g} ± {self.scale_error:.2g} (estimate)")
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
            a group together, and σ² is only approximate.
    """
    check_count("samples", samples, _FEWEST_SAMPLES)
    check_count("seed", seed, 0)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    size = len(workload.dataset)
    if size < _FEWEST_SAMPLES:
        raise ValueError(f"The data set has {size} samples; errors need {_FEWEST_SAMPLES}.")
    used = min(samples, size)
    count = min(used, max(_GROUPS, math.ceil(used / workload.eval_batch_size)))
    chosen = torch.from_numpy(np.random.default_rng(seed).choice(size, used, replace=False))
    groups, fetch = chosen.tensor_split(count), workload.fetcher()
    model = copy.deepcopy(model).to(workload.device).train(train_mode)

    def gradient(group: Tensor) -> Tensor:
        parts = gradient_of(workload.loss_of(model, fetch(group)), model)
        flat = torch.cat([part.flatten() for part in parts])
        return (flat.cpu() if flat.is_mps else flat).double()

    with seeded(seed, workload.device), torch.enable_grad():
        # With augmentation or dropout, the data set is no longer all there is to draw from.
        first, again = (gradient(chosen[: workload.eval_batch_size]) for _ in range(2))
        repeatable = (first - again).norm() <= 1e-4 * first.norm()
        gradients = ((len(group), gradient(group)) for group in groups)
        return _estimate(gradients, population=size if repeatable else math.inf)


def _estimate(gradients: Iterable[tuple[int, Tensor]], population: float) -> GradientNoise:
    """From each group's size and mean gradient."""
    spreads, overlaps = [], []
    mean, used = torch.zeros(()), 0
    for size, gradient in gradients:
        if not gradient.isfinite().all():
            raise ValueError(
                "The gradient at these weights is not finite. Measure before the run diverges."
            )
        change = gradient - mean
        if used:
            spreads.append(size * used / (size + used) * change.dot(change).item())
            overlaps.append(gradient.dot(mean).item())
        used += size
        mean = mean + change * (size / used)
    groups, spread = len(spreads) + 1, fmean(spreads)
    # ‖ḡ‖² errs by twice the error of ḡ along ḡ. The later groups show that against a settled mean.
    along = stdev(overlaps[groups // 2 :]) / math.sqrt(groups)
    return GradientNoise(
        variance=spread * (1 - 1 / population),
        variance_error=stdev(spreads) * math.sqrt((1 - groups / population) / len(spreads)),
        gradient_square=mean.dot(mean).item() - spread * (1 / used - 1 / population),
        gradient_square_error=2 * along * math.sqrt(1 - used / population),
        samples_used=used,
        exact_gradient=used == population,
    )
