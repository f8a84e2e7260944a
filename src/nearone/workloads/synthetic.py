"""Small problems whose answers are known."""

import torch
from torch import Tensor, nn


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
