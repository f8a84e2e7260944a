"""What the monitor records of a fault, and its one warning while the run trains."""

import gc
import math
import re
import tempfile
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import nearone


def train(steps, fault, *, cls=nearone.AdamW, logs=True, scaler=None, **settings):
    """Returns the monitor, and each warning with the step at which it came."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 1))
    optimizer, heard = cls(model.parameters(), lr=0.01, **settings), []
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with (
        warnings.catch_warnings(record=True) as caught,
        nearone.Monitor(optimizer, model=model) as monitor,
    ):
        warnings.simplefilter("always")
        for step in range(1, steps + 1):
            x = torch.randn(32, 8)
            loss = (model(x) - x[:, :1].sin() - 0.3 * torch.randn(32, 1)).square().mean()
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            fault(step, model, optimizer)
            scaler.step(optimizer)
            scaler.update()
            if logs:
                monitor.log(loss=loss)
            heard += [(step, str(warning.message)) for warning in caught[len(heard) :]]
    return monitor, heard


def raise_the_rate(step, _, optimizer):
    optimizer.param_groups[0]["lr"] = 3.0 if step >= 523 else 0.01


def spoil(value, steps):
    def fault(step, model, _):
        if step in steps:
            model[2].bias.grad.mul_(value)

    return fault


@pytest.mark.parametrize("cls", [nearone.AdamW, torch.optim.AdamW])
@pytest.mark.parametrize(
    ("fault", "logs", "message"),
    [
        (raise_the_rate, True, "From step 52. the loss rose"),
        (spoil(math.nan, [523]), True, "gradient of 2.bias was not finite at step 523"),
        (spoil(math.inf, [523]), False, "gradient of 2.bias was not finite at step 523"),
    ],
    ids=["diverged", "nan", "inf without a loss"],
)
def test_broken_run_warns_once_within_50_steps(cls, fault, logs, message):
    monitor, ((step, text),) = train(800, fault, cls=cls, logs=logs)
    assert 523 <= step <= 573
    assert re.search(message, text)
    assert nearone.diagnose(monitor).verdict == "broken"


def test_healthy_run_gives_no_warning_and_its_unfinished_window_is_diagnosed():
    monitor, heard = train(300, lambda *_: None)
    assert heard == []
    assert nearone.diagnose(monitor).verdict == "healthy"
    assert [(w["step"], w["whole"]) for w in monitor.snapshot().windows] == [(300, False)]


@pytest.mark.parametrize("clipping", [{}, {"max_grad_norm": 1.0}], ids=["plain", "clipped"])
def test_spike_is_recorded_with_each_tensors_norm_before_clipping(clipping):
    seen = {}

    def fault(step, model, optimizer):
        if step == 150:
            model[2].weight.grad.mul_(300)
            seen.update({name: p.grad.norm().item() for name, p in model.named_parameters()})

    monitor, _ = train(300, fault, **clipping)
    run = monitor.snapshot()
    (event,) = (event for event in run.events if event["step"] == 150)
    layers = event["layers"]
    assert dict(zip(layers["name"], layers["gradient_norm"], strict=True)) == pytest.approx(
        seen, rel=1e-4
    )
    assert max(layers["usual_gradient_norm"]) < 1
    norms = run.steps["unclipped_gradient_norm" if clipping else "gradient_norm"]
    assert norms[149] == pytest.approx(np.linalg.norm(list(seen.values())), rel=1e-5)
    (spike,) = (each for each in nearone.diagnose(run).findings if each.kind == "spike")
    assert (spike.step, spike.tensors) == (150, ("2.weight",))


@pytest.mark.parametrize(
    ("cls", "settings"),
    [(nearone.AdamW, {}), (torch.optim.AdamW, {}), (torch.optim.AdamW, {"fused": True})],
    ids=["ours", "torch's", "fused"],
)
def test_grad_scalers_skips_are_recorded_and_are_no_fault(cls, settings):
    scaler = torch.amp.GradScaler("cpu")
    monitor, heard = train(60, spoil(math.inf, [1, 2, 30]), cls=cls, scaler=scaler, **settings)
    run = monitor.snapshot()
    skips = [(e["step"], e["tensor"]) for e in run.events if e["kind"] == "skipped step"]
    assert skips == [(1, None), (1, None), (28, None)]
    assert (monitor.steps, monitor.first_non_finite, heard) == (57, None, [])
    assert run.steps["gradient_norm"].max() < 10


def test_finite_gradient_that_is_dropped_is_no_skipped_step():
    weights = torch.ones(2, requires_grad=True)
    with nearone.Monitor(optimizer := nearone.SGD([weights])) as monitor:
        for _ in range(4):
            optimizer.zero_grad()
            weights.sum().backward()
            optimizer.zero_grad()
            weights.sum().backward()
            optimizer.step()
    assert monitor.snapshot().events == []


def test_monitor_without_a_path_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(ValueError, match="seen no step"):
        nearone.Monitor(nearone.SGD([torch.ones(1)])).snapshot()
    monitor, _ = train(3, lambda *_: None)
    assert list(tmp_path.glob("nearone*"))
    del monitor
    gc.collect()
    assert not list(tmp_path.glob("nearone*"))


@pytest.mark.parametrize("bad_step", [17, 20, 30])
def test_one_nan_loss_with_a_finite_gradient_gives_no_warning(bad_step):
    weights = torch.ones(2)
    weights.grad = torch.ones(2)
    with nearone.Monitor(optimizer := nearone.SGD([weights])) as monitor:
        for step in range(1, 31):
            optimizer.step()
            monitor.log(loss=math.nan if step == bad_step else 1.0)
    assert not monitor.has_broken
