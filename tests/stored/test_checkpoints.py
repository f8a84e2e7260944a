"""Checkpoints that earlier releases wrote. Add a sample for a new format; never rewrite one."""

from pathlib import Path

import pytest
import torch
from support.pairs import assert_near, train
from torch.nn import Parameter

import nearone


def build(model):
    groups = [{"params": [model[0]], **nearone.theorem_settings("3.6")}]
    groups += [{"params": [model[1]], "bias_correction": "product"}]
    optimizer = nearone.AdamW(groups, lr=0.1, max_grad_norm=1.0)
    monitor = nearone.Monitor(optimizer, level="full", model=model, window=4)
    return {"model": model, "optimizer": optimizer, "monitor": monitor}


def fresh():
    return build(torch.nn.ParameterList(Parameter(torch.ones(n).double()) for n in (3, 2)))


def test_format_1_continues_as_if_unbroken():
    """The sample holds the state_dict of each part of `fresh()`, after the seeds 0 to 5."""
    saved = torch.load(Path(__file__).with_name("format-1.pt"), weights_only=True)
    resumed, unbroken = fresh(), fresh()
    for name, part in resumed.items():
        part.load_state_dict(saved[name])
    train(resumed["optimizer"], range(6, 10))
    train(unbroken["optimizer"], range(10))
    assert_near(resumed["model"], unbroken["model"])
    values = [
        {(b.name, b.measure): b.value for b in run["monitor"].bounds() if b.value is not None}
        for run in (resumed, unbroken)
    ]
    assert values[0] == pytest.approx(values[1], rel=1e-9)
    assert resumed["monitor"].figures()["window/gradient_measure"] == pytest.approx(
        unbroken["monitor"].figures()["window/gradient_measure"], rel=1e-9
    )


RUNS = {
    **{f"theorem 3.{n}": (nearone.Adam, nearone.theorem_settings(f"3.{n}")) for n in range(1, 7)},
    "amsgrad": (nearone.Adam, {"amsgrad": True, "eps": 0.0}),
    "sgd": (nearone.SGD, {"momentum": 0.9}),
    "rmsprop": (nearone.RMSprop, {"momentum": 0.5}),
    "adafom": (nearone.AdaFom, {}),
    "basic": (nearone.AdamW, {}),
}


def run_of(name):
    cls, settings = RUNS[name]
    model = torch.nn.ParameterList(Parameter(torch.ones(n).double()) for n in (3, 2))
    optimizer = cls(model.parameters(), lr=0.1, **settings)
    level = "basic" if name == "basic" else "full"
    monitor = nearone.Monitor(optimizer, level=level, model=model, window=4)
    return {"model": model, "optimizer": optimizer, "monitor": monitor}


@pytest.mark.parametrize("step", [1, 6])
@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("file", ["format-1-runs.pt", "format-2-runs.pt"])
def test_run_ends_as_in_the_release_that_saved_it(file, name, step):
    """Each sample has the parts of `run_of(name)` after `step` seeds, and how that run ended."""
    samples = torch.load(Path(__file__).with_name(file), weights_only=True)
    saved, run = samples[f"{name}, step {step}"], run_of(name)
    for part in run:
        run[part].load_state_dict(saved[part])
    train(run["optimizer"], range(step, 10))
    expected, monitor = saved["after 10 steps"], run["monitor"]
    assert_near(run["model"], expected["weights"])
    assert monitor.figures()["window/gradient_measure"] == pytest.approx(expected["window"])
    bounds = [] if name == "basic" else monitor.bounds()
    values = {f"{b.name} {b.measure}": b.value for b in bounds if b.value is not None}
    assert values == pytest.approx(expected["bounds"], rel=1e-9)
