"""A checkpoint that is not whole is refused, and the optimizer stays as it was."""

import copy
import math

import pytest
import torch
from support.pairs import assert_same, parameters, snapshot, train

import nearone


def checkpoint_of(cls=nearone.Adam, **settings):
    optimizer = cls(parameters(), lr=0.5, **settings)
    train(optimizer, range(3))
    return copy.deepcopy(optimizer.state_dict())


def assert_refused(checkpoint, message):
    optimizer = nearone.Adam(zip("abc", parameters(), strict=True))
    train(optimizer, range(2))
    before = snapshot(optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(checkpoint)
    assert_same(snapshot(optimizer), before)
    assert optimizer.param_groups[0]["lr"] == 1e-3


@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq", "step"])
def test_missing_part_of_the_state(key):
    checkpoint = checkpoint_of()
    del checkpoint["state"][2][key]
    assert_refused(checkpoint, rf"state of c has .* lacks \['{key}'\]")


def test_checkpoint_of_an_optimizer_with_some_of_the_same_keys():
    assert_refused(checkpoint_of(torch.optim.Adamax), r"lacks \['exp_avg_sq'\]")


@pytest.mark.parametrize("step", [-5, math.nan, math.inf])
def test_impossible_step_count(step):
    checkpoint = checkpoint_of()
    checkpoint["state"][1]["step"] = torch.tensor(step)
    assert_refused(checkpoint, "'step' of b .* damaged")


def test_keys_that_became_text():
    checkpoint = checkpoint_of()
    checkpoint["state"] = {str(key): state for key, state in checkpoint["state"].items()}
    assert_refused(checkpoint, "back into integers")


def test_something_else_than_an_optimizers_checkpoint():
    assert_refused({"optimizer": checkpoint_of(), "epoch": 3}, r"the keys \['optimizer', 'epoch'\]")
    assert_refused("checkpoint.pt", "got a str")


@pytest.mark.parametrize(
    ("cls", "option", "key"),
    [
        (nearone.Adam, {"amsgrad": True}, "max_exp_avg_sq"),
        (nearone.RMSprop, {"centered": True}, "grad_avg"),
        (nearone.RMSprop, {"momentum": 0.5}, "momentum_buffer"),
    ],
)
def test_the_vector_of_an_option_may_start_late(cls, option, key):
    checkpoint = checkpoint_of(cls)
    checkpoint["param_groups"][0] |= option
    optimizer = cls(parameters())
    optimizer.load_state_dict(checkpoint)
    train(optimizer, range(1))
    assert all(state[key].any() and state["step"] == 4 for state in optimizer.state.values())
