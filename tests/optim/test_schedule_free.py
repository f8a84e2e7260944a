import copy

import pytest
import schedulefree
import torch
from support.pairs import assert_near, assert_same, parameters, parameters_of, snapshot, train

import nearone

SETTINGS = [
    {},
    {"lr": 0.02, "betas": (0.95, 0.99), "weight_decay": 0.1, "warmup_steps": 7},
    {"lr": 0.02, "r": 1.5, "weight_lr_power": 0, "eps": 1e-3},
]


def authors(params, **settings):
    optimizer = schedulefree.AdamWScheduleFree(params, **settings)
    optimizer.train()
    return optimizer


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_matches_the_authors_package_in_both_modes(settings, dtype, backend):
    pair = [x(parameters(dtype=dtype), **settings) for x in (nearone.ScheduleFreeAdamW, authors)]
    for seeds, lr in (range(1), 0.0), (range(8), 0.02), (range(3), 0.005):
        for act in (
            lambda x, seeds=seeds: train(x, seeds),
            lambda x: x.eval(),
            lambda x: x.train(),
        ):
            for optimizer in pair:
                optimizer.param_groups[0]["lr"] = lr
                act(optimizer)
            assert_near(*map(parameters_of, pair))


def test_step_in_eval_mode_raises_and_modes_can_be_set_twice():
    optimizer = nearone.ScheduleFreeAdamW(params := parameters())
    train(optimizer, range(3))
    before = snapshot(optimizer)
    with optimizer.averaged():
        average = copy.deepcopy(params)
        optimizer.eval()  # as Trainer's evaluation does
        with pytest.raises(RuntimeError, match=r"train\(\) cannot run inside"):
            optimizer.train()
    for _ in range(2):
        optimizer.eval()
        with optimizer.averaged():
            assert_same(params, average)
    with pytest.raises(RuntimeError, match=r"eval mode.*optimizer.train\(\)"):
        optimizer.step()
    optimizer.train()
    optimizer.train()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("build", [nearone.ScheduleFreeAdamW, authors])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_checkpoint_of_either_mode_resumes(build, mode):
    source = build(parameters(), **SETTINGS[1])
    train(source, range(5))
    getattr(source, mode)()
    resumed = nearone.ScheduleFreeAdamW(copy.deepcopy(parameters_of(source)))
    resumed.load_state_dict(source.state_dict())
    for optimizer in (source, resumed):
        optimizer.train()
        train(optimizer, range(5, 10))
        optimizer.eval()
    assert_near(parameters_of(resumed), parameters_of(source))


def test_weights_loaded_in_eval_mode_are_not_mixed_with_the_old():
    optimizer = nearone.ScheduleFreeAdamW(params := parameters([(2000,)]), lr=0.3)
    train(optimizer, range(5))
    optimizer.eval()
    params[0].data.fill_(5.0)
    optimizer.train()
    assert_near(params, [0.9 * 5.0 + 0.1 * optimizer.state[params[0]]["z"]])


def test_z_is_never_narrower_than_the_weights():
    optimizer = nearone.ScheduleFreeAdamW(params := parameters(), state_dtype=torch.bfloat16)
    train(optimizer, [0])
    state = optimizer.state[params[0]]
    assert (state["z"].dtype, state["exp_avg_sq"].dtype) == (torch.float32, torch.bfloat16)


def test_bad_settings():
    with pytest.raises(ValueError, match=r"betas\[0\] above 0"):
        nearone.ScheduleFreeAdamW(parameters(), betas=(0, 0.9))
    with pytest.raises(ValueError, match="Invalid warmup_steps"):
        nearone.ScheduleFreeAdamW(parameters(), warmup_steps=-1)
