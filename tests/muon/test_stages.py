"""Muon with clipping, 16-bit weights, averaging and the monitor, and among threads and signals."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.muon import Reference, distance
from support.pairs import assert_near, assert_same, parameters, set_gradients, snapshot, train
from torch.nn import Parameter

import nearone
from nearone.engine import directions

SHAPES = [(7, 5), (6, 20), (7, 5)]


def test_clipping_equals_torchs_and_skips_a_bad_gradient(backend):
    ours, theirs = parameters(SHAPES, torch.float64), parameters(SHAPES, torch.float64)
    optimizer, reference = nearone.Muon(ours, 0.1, max_grad_norm=20.0), Reference(theirs, 0.1)
    for step, scale in enumerate([1, 50, 3]):
        for params in ours, theirs:
            set_gradients(params, step)
            params[0].grad *= scale
        torch.nn.utils.clip_grad_norm_(theirs, 20.0)
        optimizer.step()
        reference.step()
    assert_near(ours, theirs)
    before, ours[1].grad[0, 0] = snapshot(optimizer), torch.inf
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_nan_shows_in_its_own_matrix_only(backend):
    set_gradients(params := parameters(SHAPES), 0)
    params[0].grad.view(torch.int32)[0, 0] = 2**31 - 1  # a GPU's NaN, which rounding up would lose
    nearone.Muon(params).step()
    assert [p.isnan().all().item() for p in params] == [True, False, False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_weights_keep_steps_below_their_spacing(dtype):
    narrow, wide = (Parameter(torch.full((48, 48), 1.5, dtype=x)) for x in (dtype, torch.float64))
    (gradient,) = parameters([(48, 48)], dtype)
    lr = 0.1 * torch.finfo(dtype).eps
    for p, cls in (narrow, nearone.Muon), (wide, Reference):
        p.grad, optimizer = gradient.detach().to(p.dtype), cls([p], lr, weight_decay=0)
        for _ in range(150):
            optimizer.step()
    moved, expected = narrow.double() - 1.5, wide - 1.5
    assert (moved * expected).sum().item() == pytest.approx(expected.square().sum().item(), rel=0.1)


def test_every_back_end_agrees_on_bfloat16_state(backend):
    ours, theirs = parameters(SHAPES), parameters(SHAPES)
    optimizer = nearone.Muon(ours, 1.0, weight_decay=1.0, state_dtype=torch.bfloat16)
    train(optimizer, range(2))
    train(Reference(theirs, 1.0, weight_decay=1.0), range(2))
    assert optimizer.state[ours[0]]["momentum_buffer"].dtype == torch.bfloat16
    assert max(map(distance, ours, theirs)) < 0.05


def test_average_is_that_of_the_weights(backend):
    ours, theirs = parameters(SHAPES, torch.float64), parameters(SHAPES, torch.float64)
    optimizer, reference = nearone.Muon(ours, 0.1, ema_decay=0.75), Reference(theirs, 0.1)
    train(optimizer, range(2))
    train(reference, [0])
    first = [p.detach().clone() for p in theirs]
    train(reference, [1])
    with optimizer.averaged():
        assert_near(ours, [0.75 * x + 0.25 * p for x, p in zip(first, theirs, strict=True)])
    assert_near(ours, theirs)


def test_monitor_measures_the_step_and_changes_no_bit(backend):
    plain, watched = (nearone.Muon(parameters(SHAPES), 0.1) for _ in range(2))
    params = watched.param_groups[0]["params"]
    train(plain, range(3))
    with nearone.Monitor(watched, window=2) as monitor:
        train(watched, range(2))
        before = torch.cat([p.detach().flatten() for p in params])
        train(watched, [2])
        figures = monitor.figures()
    assert_same(snapshot(watched), snapshot(plain))
    moved = torch.cat([p.detach().flatten() for p in params]) - before
    assert figures["update_norm"] == pytest.approx(moved.norm().item(), rel=1e-5)


def test_no_bound_of_the_paper_is_claimed():
    optimizer = nearone.Muon(parameters(SHAPES), 0.1)
    with nearone.Monitor(optimizer, level="full") as monitor:
        train(optimizer, range(4))
    assert {x.name for x in monitor.bounds() if x.value is not None} == {"cauchy-schwarz"}


def test_threads_take_turns():
    shared, alone = nearone.Muon(parameters(SHAPES)), nearone.Muon(parameters(SHAPES))
    train(alone, [0] * 41)
    train(shared, [0])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: shared.step(), range(40)))
    assert_same(snapshot(shared), snapshot(alone))


@pytest.mark.parametrize("event", ["signal", "moved weights"])
def test_step_is_whole_whatever_happens_during_the_products(event, monkeypatch):
    plain, disturbed = nearone.Muon(parameters(SHAPES)), nearone.Muon(params := parameters(SHAPES))
    train(plain, range(1))
    orthogonalize = directions.orthogonalize

    def disturb(*arguments):
        monkeypatch.setattr(directions, "orthogonalize", orthogonalize)
        if event == "signal":
            signal.raise_signal(signal.SIGINT)
        else:
            params[0].data = params[0].data.clone()
        return orthogonalize(*arguments)

    monkeypatch.setattr(directions, "orthogonalize", disturb)
    was_interrupted, handler = False, signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        train(disturbed, range(1))
    except KeyboardInterrupt:
        was_interrupted = True
    finally:
        signal.signal(signal.SIGINT, handler)
    assert was_interrupted == (event == "signal")
    assert_same(snapshot(disturbed), snapshot(plain))
