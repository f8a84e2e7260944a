"""Small problems whose answers are known."""

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from nearone.workloads.workload import Workload


class NoisyQuadratic(nn.Module):
    """f(θ) = ½ Σ h_i θ_i², with h from 0.1 to 1. A sample ξ adds the noise ξ to the gradient."""

    curvature: Tensor

    def __init__(self, dimension: int = 20) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(dimension))
        self.register_buffer("curvature", torch.logspace(-1, 0, dimension))

    def forward(self, noise: Tensor) -> Tensor:
        """The mean loss of a batch of samples."""
        return (self.curvature * self.weights / 2 + noise.mean(dim=0)) @ self.weights


class Reddi(nn.Module):
    """The counterexample of Reddi et al.: a sample is a slope, and θ belongs in [-1, 1].

    Quadratic walls stand in for their projection, so that any optimizer runs on it unchanged.
    """

    STIFFNESS = 100.0

    def __init__(self) -> None:
        super().__init__()
        self.position = nn.Parameter(torch.zeros(1))

    def forward(self, slopes: Tensor) -> Tensor:
        outside = (self.position.abs() - 1).relu()
        return (slopes.mean() * self.position + self.STIFFNESS / 2 * outside.square()).sum()


def own_loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    """For a model that returns its loss."""
    loss: Tensor = model(*batch)
    return loss


def quadratic() -> Workload:
    """The noise has mean 0 and variance 1 in each of 20 directions, so min f = 0 and σ² = 20."""
    noise = torch.randn(4096, 20, generator=torch.Generator().manual_seed(0))
    noise = (noise - noise.mean(dim=0)) / noise.std(dim=0, correction=0)
    data = TensorDataset(noise)
    return Workload(NoisyQuadratic, data, own_loss, eval_batch_size=len(data), name="quadratic")


def reddi() -> Workload:
    """One slope in 100 is 1010 and the rest are -10. Their mean is 0.2, so θ = -1 is best."""
    slopes = torch.tensor([1010.0] + [-10.0] * 99)
    return Workload(Reddi, TensorDataset(slopes), own_loss, name="reddi")
