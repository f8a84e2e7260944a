import math

import pytest
import torch
from support.pairs import Pair, assert_same, parameters, snapshot, train
from torch.nn import Parameter

import nearone


def test_zero_eps_leaves_a_dead_coordinate_still(variant):
    if "eps" not in variant.build(parameters()).defaults:
        pytest.skip("this optimizer has no eps")
    (p,) = parameters([(40,)])
    start = p.detach().clone()
    optimizer = variant.build([p], eps=0, weight_decay=0)
    for _ in range(3):
        p.grad = torch.arange(40.0) % 2
        optimizer.step()
    assert_same(p.detach()[::2], start[::2])
    assert (p != start)[1::2].all()
    assert p.isfinite().all()


def test_fading_moments_skip_the_subnormals_and_leave_the_callers_mode(variant, backend):
    """The time that this saves is in the benchmark."""
    pair = Pair(variant, parameters([(40,)]), weight_decay=0)
    pair.run(1, alter=lambda: pair.params[0].grad.fill_(1))
    pair.params[0].grad.zero_()
    for _ in range(1000 if backend == "fused" else 10):
        pair.ours.step()
    tiny = torch.finfo(torch.float32).tiny
    for value in pair.ours.state[pair.params[0]].values():
        assert ((value == 0) | (value.abs() >= torch.finfo(value.dtype).tiny)).all()
    assert (torch.full((100_000,), tiny) / 4 > 0).all()  # on every thread
    assert math.ulp(0.0) * 2 > 0


def test_step_count_passes_2_to_the_24(variant):
    counting = {"lr_power": 0.25} if variant.cls is nearone.SGD else {}
    optimizer = variant.build(params := parameters(), **counting)
    train(optimizer, range(1))
    saved = optimizer.state_dict()
    saved["state"][0]["step"] = torch.tensor(2.0**24)
    optimizer.load_state_dict(saved)
    train(optimizer, range(2))
    step = optimizer.state[params[0]]["step"]
    assert (step.item(), step.dtype) == (2**24 + 2, torch.float64)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf, torch.tensor(math.nan)], ids=str)
@pytest.mark.parametrize("name", ["lr", "weight_decay"])
def test_bad_setting_written_later_raises_before_any_change(variant, name, bad):
    pair = Pair(variant, arrange=lambda ps: [{"params": ps[:2]}, {"params": ps[2:]}])
    pair.run(3)
    before, group = snapshot(pair.ours), pair.ours.param_groups[1]
    good, group[name] = group[name], bad
    for _ in range(2):
        with pytest.raises(ValueError, match=f"Invalid {name}"):
            pair.ours.step()
    assert_same(snapshot(pair.ours), before)
    group[name] = good
    pair.run(3)


@pytest.mark.parametrize("name", ["lr", "weight_decay"])
def test_schedule_that_ends_below_zero_steps_on_and_warns_once_beyond_rounding(variant, name):
    pair = Pair(variant)

    def run_with(value):
        pair.ours.param_groups[0][name] = pair.theirs.param_groups[0][name] = value
        pair.run(2)

    run_with(0.01)
    run_with(-3e-20)
    with pytest.warns(UserWarning, match=f"{name} is -0.001"):
        run_with(-1e-3)
    run_with(-2e-3)


def test_scheduler_that_writes_a_beta_above_one(variant):
    optimizer = variant.build(parameters())
    if "betas" not in optimizer.defaults:
        pytest.skip("this optimizer has no betas")
    train(optimizer, range(29))
    before = snapshot(optimizer)
    optimizer.param_groups[0]["betas"] = (1.045, 0.999)
    with pytest.raises(ValueError, match=r"betas\[0\].*below 1, got 1\.045"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_overflowing_square_stays_as_finite_as_in_torch(drop_in):
    ours, theirs = Parameter(torch.ones(20)), Parameter(torch.ones(20))
    for p, build in (ours, drop_in.build), (theirs, drop_in.reference):
        optimizer = build([p])
        for size in (1e30, 1.0, 1.0):
            p.grad = torch.full((20,), size)
            optimizer.step()
    torch.testing.assert_close(ours, theirs, equal_nan=True)


def test_nan_gradient_reaches_only_its_own_weight(variant):
    (p,) = parameters([(40,)])
    p.grad = torch.ones(40)
    p.grad[[3, 39]] = math.nan
    variant.build([p]).step()
    assert p.isnan().nonzero().flatten().tolist() == [3, 39]


def test_infinite_weight_stays_infinite(variant):
    """As in an attention mask that is kept as a parameter."""
    p = Parameter(torch.tensor([-math.inf, 1.0]))
    train(variant.build([p], weight_decay=0), range(2))
    assert p[0] == -math.inf
