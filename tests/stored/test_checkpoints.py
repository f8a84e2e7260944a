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
