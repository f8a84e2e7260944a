"""One small regression that every trainer is given, and ways to compare its runs."""

import numpy as np
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import nearone

SETTINGS = {"lr": 0.02, "weight_decay": 0.1}
CLIP = 0.05
"""Below every gradient's norm here, so that each step is clipped."""


def make_net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 1))


def make_samples(count=48):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(1))
    return [{"x": row, "labels": row[:1] * row[1:2] + 2} for row in x]


def make_loader(batch_size=4, count=48):
    return torch.utils.data.DataLoader(make_samples(count), batch_size)


def loss_of(net, batch):
    return nn.functional.mse_loss(net(batch["x"]), batch["labels"])


def assert_same_weights(model, other, *, exactly=False):
    tolerances = {"rtol": 0, "atol": 0} if exactly else {}
    torch.testing.assert_close(model.state_dict(), other.state_dict(), **tolerances)


def assert_same_record(path, other_path, *, rtol=1e-12, ignore=()):
    run, other = nearone.load_run(path), nearone.load_run(other_path)
    assert run.steps.keys() == other.steps.keys()
    for name in run.steps.keys() - {"time", *ignore}:
        np.testing.assert_allclose(
            run.steps[name], other.steps[name], rtol, atol=rtol / 100, err_msg=name
        )
    assert run.windows
    for window, twin in zip(run.windows, other.windows, strict=True):
        assert window["step"] == twin["step"]
        for part, twin_part in ((window, twin), (window.get("run"), twin.get("run"))):
            if part:
                np.testing.assert_allclose(
                    part["gradient_measure"], twin_part["gradient_measure"], rtol
                )


def read_scalars(folder):
    """TensorBoard's view of a folder: for each tag, the values by step."""
    events = EventAccumulator(str(folder)).Reload()
    return {
        tag: {event.step: event.value for event in events.Scalars(tag)}
        for tag in events.Tags()["scalars"]
    }
