"""For a convex loss, the gradient measure bounds the excess loss of the averaged weights."""

import pytest
import torch

import nearone

STEPS = 200


def problem(seed):
    """Least absolute deviations, which is convex and not smooth. Its minimum is 0, at `best`."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(40, 5, generator=generator).double()
    best = torch.randn(5, generator=generator).double()
    return (lambda weights: (inputs @ (weights - best)).abs().mean()), best


def descend(optimizer, weights, loss):
    optimizer.zero_grad()
    loss(weights).backward()
    optimizer.step()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("lr", [0.01, 0.3])
def test_plain_mean_of_adams_weights(seed, lr):
    (loss, best), weights = problem(seed), torch.zeros(5, dtype=torch.float64, requires_grad=True)
    optimizer = nearone.Adam([weights], lr=lr, ema_power=0)
    descend(optimizer, weights, loss)
    # The average is of the weights after each step, where the next step's gradient is taken.
    with nearone.Monitor(optimizer, level="full") as monitor:
        for _ in range(STEPS):
            with optimizer.averaged():
                excess = loss(weights).item()
            descend(optimizer, weights, loss)
    assert 0 < excess <= monitor.measure("gradient", [best])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("lr", [0.03, 1.0])
def test_schedule_free(seed, lr):
    (loss, best), weights = problem(seed), torch.zeros(5, dtype=torch.float64, requires_grad=True)
    optimizer, measure = nearone.ScheduleFreeAdamW([weights], lr=lr), 0.0
    descend(optimizer, weights, loss)
    # Its measure is taken at z, with the gradient at y.
    for step in range(1, STEPS + 1):
        z = optimizer.state[weights]["z"].clone()
        with optimizer.averaged():
            excess = loss(weights).item()
        descend(optimizer, weights, loss)
        measure += (weights.grad @ (z - best)).item()
        assert excess <= measure / step + 1e-12
