import numpy as np
import pytest
import torch

import nearone


def rattle(steps, lr, start=0.0, rates=lambda step: 1.0, **keywords):
    """SGD on ½‖θ‖² with unit gradient noise, whose excess loss settles at d·lr / (2(2 - lr))."""
    p, generator = torch.full((2000,), start), torch.Generator().manual_seed(0)
    optimizer = nearone.SGD([p], **keywords)
    with nearone.Monitor(optimizer) as monitor:
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = lr * rates(step)
            p.grad = p + torch.randn(len(p), generator=generator)
            optimizer.step()
    return monitor


def test_estimate_is_the_closed_form_noise_floor():
    monitor = rattle(1200, lr=0.1)
    assert monitor.last_window["step"] == 1000
    assert monitor.last_window["phase"] == "noise"
    assert monitor.cooldown_gain() == pytest.approx(2000 * 0.1 / (2 * 1.9), rel=0.15)


def test_estimate_is_in_units_of_the_loss_under_clipping():
    """Clipping to about half the gradient's norm acts as half the rate."""
    monitor = rattle(1000, lr=0.2, max_grad_norm=np.sqrt(2000) / 2)
    assert monitor.cooldown_gain() == pytest.approx(2000 * 0.1 / (2 * 1.9), rel=0.15)


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda: rattle(600, lr=0.1), "first window"),
        (lambda: rattle(1000, lr=1e-3, start=30.0), "plain descent"),
        (lambda: rattle(1000, lr=0.1, rates=lambda step: 1 - step / 1000), "changed by more"),
    ],
)
def test_declines_and_says_why(run, reason):
    monitor = run()
    assert monitor.cooldown_gain() is None
    assert reason in monitor.last_window["cooldown_status"]


def test_descent_is_told_from_noise():
    assert rattle(500, lr=1e-3, start=30.0).last_window["phase"] == "descending"
    assert rattle(499, lr=0.1).cooldown_gain() is None


@pytest.mark.parametrize("bad_step", [1010, 1200, 1490])
@pytest.mark.parametrize("clipping", [{}, {"max_grad_norm": 1.0}], ids=["plain", "clipped"])
def test_one_bad_batch_gives_no_estimate_and_the_reason(bad_step, clipping):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
    optimizer = nearone.Adam(model.parameters(), lr=0.01, **clipping)
    with nearone.Monitor(optimizer) as monitor:
        for step, (x, noise) in enumerate(
            zip(torch.randn(1500, 16, 8), torch.randn(1500, 16, 1), strict=True)
        ):
            optimizer.zero_grad()
            error = model(x * (255 if step == bad_step else 1)) - x[:, :1].sin() - 0.7 * noise
            error.square().mean().backward()
            optimizer.step()
            if step == 999:
                assert "usual norm" not in monitor.last_window["cooldown_status"]
    assert monitor.cooldown_gain() is None
    assert "times the usual norm" in monitor.last_window["cooldown_status"]
