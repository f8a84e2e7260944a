"""`averaged()`, for a moving average and for Schedule-Free's."""

import copy
from functools import partial

import pytest
import torch
from support.pairs import assert_same, parameters, snapshot, train
from torch.nn import Parameter

import nearone
from nearone.optim import averages

EMA = partial(nearone.AdamW, lr=0.1, ema_decay=0.9)
BUILDERS = pytest.mark.parametrize("build", [EMA, partial(nearone.ScheduleFreeAdamW, lr=0.1)])
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]


@pytest.fixture(autouse=True)
def _small_slices(monkeypatch):
    monkeypatch.setattr("nearone.kernels.layout._CPU_SLICE", 1000)


@BUILDERS
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_weights_and_state_come_back_exactly_even_after_an_error(build, dtype):
    params = parameters([(50, 70), (), (0,), (3000,)], dtype)
    params += [Parameter(params[0].detach().clone().T[::2])]
    optimizer = build([{"params": params[:3]}, {"params": params[4:]}])
    params[3].data *= 1e-6  # float16's subnormals
    optimizer.add_param_group({"params": params[3], "lr": 1e-6})
    train(optimizer, range(6))
    before, addresses = snapshot(optimizer), [p.data_ptr() for p in params]

    def evaluate():
        with optimizer.averaged(), optimizer.averaged():
            assert [p.data_ptr() for p in params] == addresses
            assert not torch.equal(params[0], before[0][0])
            if build is EMA:
                assert_same(params[0].detach(), before[1][0]["ema"].to(dtype))
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), torch.inference_mode():
        evaluate()
    assert_same(snapshot(optimizer), before)
    train(optimizer, [0])


@BUILDERS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_no_second_copy_of_the_model_is_made(build, dtype):
    optimizer = build(params := parameters([(40, 1000)], dtype))
    train(optimizer, range(6))
    block = optimizer.averaged()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        block.__enter__()
    block.__exit__(None, None, None)
    sizes = [event.self_cpu_memory_usage for event in profile.function_events]
    assert max(sizes) <= 8 * 1000
    assert sum(sizes) < 0.1 * params[0].nbytes


@pytest.mark.parametrize(
    ("build", "operation"), [(EMA, "_exchange"), (nearone.ScheduleFreeAdamW, "_kept")]
)
@pytest.mark.parametrize("failing_call", [1, 4])
def test_running_out_of_memory_half_way_in_undoes_it(build, operation, failing_call, monkeypatch):
    optimizer = build(parameters([(3000,), (3000,)]))
    train(optimizer, range(3))
    before, real, calls = snapshot(optimizer), getattr(averages, operation), iter(range(99))

    def failing(*arguments):
        if next(calls) == failing_call:
            raise torch.OutOfMemoryError
        return real(*arguments)

    monkeypatch.setattr(averages, operation, failing)
    with pytest.raises(torch.OutOfMemoryError), optimizer.averaged():
        pass
    assert_same(snapshot(optimizer), before)


@BUILDERS
def test_what_would_mistake_the_average_for_the_weights_is_refused(build):
    optimizer = build(parameters())
    train(optimizer, range(3))
    before, saved = snapshot(optimizer), optimizer.state_dict()
    with optimizer.averaged():
        for call in (
            optimizer.step,
            partial(optimizer.step, pytest.fail),
            optimizer.state_dict,
            optimizer.keep_average,
            partial(optimizer.load_state_dict, saved),
            partial(copy.deepcopy, optimizer),
        ):
            with pytest.raises(RuntimeError, match=r"inside `with optimizer.averaged\(\)`"):
                call()
    assert_same(snapshot(optimizer), before)


@BUILDERS
def test_keep_average_leaves_what_averaged_shows(build):
    optimizer = build(params := parameters())
    train(optimizer, range(3))
    with optimizer.averaged():
        expected = copy.deepcopy(params)
    optimizer.keep_average()
    assert_same(params, expected)


@BUILDERS
def test_monitor_sees_no_outside_movement(build):
    optimizer = build(parameters())
    with nearone.Monitor(optimizer, level="full", window=2) as monitor:
        for seed in range(5):
            train(optimizer, [seed])
            with optimizer.averaged():
                pass
    assert not any("moved the weights" in bound.status for bound in monitor.bounds())


def test_only_groups_with_an_average_change_and_it_can_begin_in_mid_run():
    averaged, plain, idle = params = parameters()
    optimizer = nearone.SGD([{"params": [averaged]}, {"params": [plain]}], lr=0.1, momentum=0.5)
    train(optimizer, range(3))
    assert not optimizer.has_average
    with pytest.raises(RuntimeError, match="keeps no average"), optimizer.averaged():
        pass
    start = averaged.detach().clone()
    optimizer.param_groups[0]["ema_decay"] = 0.75
    train(optimizer, [3])
    optimizer.add_param_group({"params": [idle], "ema_power": 3})
    expected = [start.lerp(averaged, 0.25), plain.clone(), idle.clone()]
    with optimizer.averaged():
        torch.testing.assert_close(params, expected)


def test_parameter_that_moves_inside_the_block_gets_its_weights_back():
    optimizer = EMA(params := parameters())
    train(optimizer, range(3))
    before = snapshot(optimizer)
    with optimizer.averaged():
        params[0].data = params[0].data.T.contiguous().T
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"ema_decay": 1.0}, "ema_decay.*below 1"),
        ({"ema_power": -1}, "ema_power.*at least 0"),
        ({"ema_decay": 0.9, "ema_power": 3}, "choose one"),
    ],
)
def test_bad_settings(keywords, message):
    with pytest.raises(ValueError, match=message):
        nearone.AdamW(parameters(), **keywords)
