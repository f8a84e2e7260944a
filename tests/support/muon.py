"""Muon in float64, by the singular value decomposition and with no matrix iteration."""

import torch

from nearone.rules.muon import fitted_quintics

TORCH_QUINTICS = ((3.4445, -4.7750, 2.0315),) * 5


def by_svd(matrix, quintics=TORCH_QUINTICS, order=2):
    """`order` is that of the norm of the singular values by which they are divided."""
    u, s, vh = torch.linalg.svd(matrix.double(), full_matrices=False)
    s = s / s.norm(order).clamp(min=1e-7)
    for a, b, c in quintics:
        s = a * s + b * s**3 + c * s**5
    return u * s @ vh


def twin_direction(matrix):
    return by_svd(matrix) * max(1, len(matrix) / matrix.shape[1]) ** 0.5


def model_direction(kernel):
    direction = by_svd(kernel.flatten(1), fitted_quintics(3), order=4)
    return (0.2 * direction / direction.square().mean(1, keepdim=True).sqrt()).view(kernel.shape)


class Reference(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay=0.1, momentum=0.95, direction=twin_direction):
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.direction = direction

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            mu = group["momentum"]
            for p in (p for p in group["params"] if p.grad is not None):
                m = self.state[p]["m"] = mu * self.state[p].get("m", 0.0) + (1 - mu) * p.grad
                direction = self.direction(mu * m + (1 - mu) * p.grad)
                p -= group["lr"] * (direction + group["weight_decay"] * p)


def distance(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()
