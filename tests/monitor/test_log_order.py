"""A logged value reaches the row of its own step, wherever in the loop it is logged."""

import math

import numpy as np
import pytest
import torch

import nearone

# F: forward, B: backward, S: step, Z: zero_grad, L: log
ORDERS = ["ZFBSL", "ZFBLS", "ZFLBS", "FBSZL", "FBSLZ", "FBLSZ", "FLBSZ", "FLZBS", "FZBLS"]


def run(path, order, losses, *, every=1, in_place=False, log=lambda loss: loss, before=None):
    weights = torch.ones(4, requires_grad=True)
    optimizer, scaler = nearone.SGD([weights], lr=0.0), torch.amp.GradScaler("cpu", init_scale=1.0)
    with nearone.Monitor(optimizer, path) as monitor:
        if before:
            before(monitor)
        for index, value in enumerate(losses, start=1):
            for call in order:
                if call == "F":
                    loss = (weights.square().sqrt() * value).mean()
                elif call == "B":
                    scaler.scale(loss).backward()
                elif call == "S":
                    scaler.step(optimizer)
                    scaler.update()
                elif call == "Z" and in_place:
                    optimizer.zero_grad(set_to_none=False)
                elif call == "Z":
                    weights.grad = None
                elif index % every == 0:
                    monitor.log(loss=log(loss))
    return nearone.load_run(path).steps["loss"].tolist()


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("log", [lambda loss: loss, torch.Tensor.item], ids=["tensor", "float"])
def test_any_order_of_calls(tmp_path, order, in_place, log):
    assert run(tmp_path, order, [1, 2, 3, 4, 5], in_place=in_place, log=log) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("order", ORDERS)
def test_skipped_steps_and_a_loss_that_is_scaled_for_the_log(tmp_path, order):
    losses = [math.inf, 1, 2, math.inf, math.nan, 3, math.inf]
    assert run(tmp_path, order, losses, log=lambda loss: (2 * loss).item()) == [2, 4, 6]


@pytest.mark.parametrize("order", ["ZFBSL", "ZFBLS", "FBSZL"])
def test_loss_that_is_logged_only_now_and_then(tmp_path, order):
    logged = run(tmp_path, order, [1, 2, 3, 4, 5], every=2)
    np.testing.assert_array_equal(logged, [math.nan, 2, math.nan, 4, math.nan])


@pytest.mark.parametrize("order", ORDERS)
def test_evaluation_before_the_first_step_shifts_nothing(tmp_path, order):
    assert run(tmp_path, order, [1, 2, 3], before=lambda monitor: monitor.log(loss=9)) == [1, 2, 3]


@pytest.mark.parametrize("to_none", [False, True])
def test_critics_loss_is_logged_after_the_generators_backward_pass(tmp_path, to_none):
    critic, generator = (torch.ones(2, requires_grad=True) for _ in range(2))
    optimizer = nearone.SGD([critic])
    with nearone.Monitor(optimizer, tmp_path) as monitor:
        for step in range(1, 5):
            optimizer.zero_grad(to_none)
            critic.sum().backward()
            optimizer.step()
            (critic * generator).sum().backward()
            monitor.log(loss=step)
    assert nearone.load_run(tmp_path).steps["loss"].tolist() == [1, 2, 3, 4]


def test_heads_that_are_used_in_turn_and_a_monitor_that_starts_late(tmp_path):
    heads = [torch.ones(2, requires_grad=True) for _ in range(2)]
    optimizer = nearone.SGD(heads)
    heads[0].sum().backward()
    optimizer.step()
    with nearone.Monitor(optimizer, tmp_path) as monitor:
        for step in range(1, 6):
            loss = heads[step % 2].square().sum()
            monitor.log(loss=step)
            optimizer.zero_grad()
            loss.backward()
            monitor.log(other=step)
            optimizer.step()
    steps = nearone.load_run(tmp_path).steps
    assert steps["loss"].tolist() == steps["other"].tolist() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("order", ["FBSZL", "ZFBSL", "ZFBLS"])
def test_gradients_zeroed_in_place_and_a_loss_that_is_scaled_for_the_log(tmp_path, order):
    assert run(tmp_path, order, [1, 2, 3], in_place=True, log=lambda loss: 2 * loss) == [2, 4, 6]


def test_evaluations_with_autograd_on_stay_in_their_rows(tmp_path):
    weights = torch.ones(2, requires_grad=True)
    with nearone.Monitor(optimizer := nearone.SGD([weights], lr=0.0), tmp_path) as monitor:
        for step in range(7):
            if step:
                weights.square().sum().backward()
                optimizer.step()
                optimizer.zero_grad()
            if step % 3 == 0:
                monitor.log(score=(step * weights.square()).mean())
    assert nearone.load_run(tmp_path).steps["score"][[2, 5]].tolist() == [3, 6]
