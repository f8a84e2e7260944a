"""Packed moments, an average and Schedule-Free, as first stored. Never rewrite the sample."""

from pathlib import Path

import pytest
import torch
from support.pairs import assert_near, assert_same, parameters_of, train
from torch.nn import Parameter

import nearone


@pytest.mark.parametrize("name", ["AdamW", "Adamax", "ScheduleFreeAdamW"])
def test_sample_means_what_it_meant(name):
    """Each is of a run after the seeds 0 to 5, with what it then gave."""
    sample = torch.load(Path(__file__).with_name("optimizer-state-2.pt"), weights_only=True)[name]
    optimizer = getattr(nearone, name)(list(map(Parameter, sample["weights"])))
    optimizer.load_state_dict(sample["optimizer"])
    assert_same(optimizer.unpacked_state_dict()["state"], sample["unpacked"])
    with optimizer.averaged():
        assert_near(parameters_of(optimizer), sample["averaged"])
    train(optimizer, [6])
    assert_near(parameters_of(optimizer), sample["after the seed 6"])
