"""Whatever is changed between steps, a kept plan does just what a new one does, and torch."""

import copy
import random

import pytest
import torch
from support.pairs import assert_near, assert_same, parameters, parameters_of, tensors

import nearone

SHAPE, COUNT, STEPS = (3, 5), 8, 30
LAYOUTS = [torch.clone, lambda x: x.repeat_interleave(2, dim=1)[:, ::2]]


def change(optimizer, rng):
    """Make one random change. Returns the optimizer to go on with."""
    groups, state, params = optimizer.param_groups, optimizer.state, parameters_of(optimizer)
    (p, other), group = rng.sample(params, 2), rng.choice(groups)
    key, layout = rng.choice(["step", "exp_avg", "exp_avg_sq"]), rng.choice(LAYOUTS)
    match rng.randrange(16):
        case 0:
            p.data = layout(p.data)
        case 1:
            p.data = other.data
        case 2:
            p.requires_grad_(not p.requires_grad)
        case 3 if key in state.get(p, {}):
            state[p][key] = state[p][key] + 1
        case 4:
            state.pop(p, None)
        case 5:
            state[p]  # which leaves an empty entry
        case 6 if state.get(p):
            state[p]["note"] = "mine"
        case 7:
            state["note"] = rng.choice([1, {"mine": torch.ones(1)}])
        case 8:
            rng.shuffle(group["params"])
        case 9 if group["params"]:
            rng.choice(groups)["params"].append(group["params"].pop())
        case 10:
            new = parameters([SHAPE], torch.float64, rng.randrange(100))
            limit = group.get("max_grad_norm")
            optimizer.add_param_group({"params": new, "lr": 0.03, "max_grad_norm": limit})
        case 11:
            group["amsgrad"] = not group["amsgrad"]
        case 12:
            limit = None if group.get("max_grad_norm") else 1.0
            for each in groups:
                each["max_grad_norm"] = limit
        case 13:
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        case 14:
            return copy.deepcopy(optimizer)
    return optimizer


def give_gradients(optimizer, rng, share, transposes):
    """To that share of the parameters. A NaN comes only when clipping will skip the step."""
    optimizer.zero_grad()
    is_ours = isinstance(optimizer, nearone.AdamW)
    for p in parameters_of(optimizer):
        if p.requires_grad and rng.random() < share:
            (gradient,), odd = tensors([SHAPE], torch.float64, rng.getrandbits(32)), rng.random()
            if odd < 0.02 or (odd > 0.1 and transposes):
                gradient = gradient.T.contiguous().T
            elif odd < 0.04:  # whole numbers, whose squares float32 adds exactly
                gradient = gradient.round().to(torch.float32 if is_ours else torch.float64)
            elif odd < 0.05 and optimizer.param_groups[0].get("max_grad_norm"):
                gradient[0, 0] = torch.nan
            p.grad_dtype, p.grad = None, gradient


def step_in_torch(optimizer):
    """With what torch lacks: clipping, and a maximum that is switched on in mid-run."""
    limit = optimizer.param_groups[0].get("max_grad_norm")
    if limit and torch.nn.utils.clip_grad_norm_(parameters_of(optimizer), limit).isnan():
        return
    for group in optimizer.param_groups:
        for p in group["params"]:
            if group["amsgrad"] and optimizer.state.get(p):
                optimizer.state[p].setdefault("max_exp_avg_sq", torch.zeros_like(p))
    optimizer.step()


def run(cls, step, seed):
    """Yields the weights after each step."""
    rng, monitor = random.Random(seed), None
    optimizer = cls(parameters([SHAPE] * COUNT, torch.float64), lr=0.1, foreach=False)
    optimizer.param_groups[0]["max_grad_norm"] = rng.choice([None, 1.0])
    for _ in range(STEPS):
        while rng.random() < 0.4:
            optimizer = change(optimizer, rng)
        if rng.random() < 0.05 and cls is nearone.AdamW:
            monitor = monitor.close() if monitor else nearone.Monitor(optimizer)
        give_gradients(optimizer, rng, share=rng.choice([0.3, 0.6, 1.0]), transposes=seed % 3 == 0)
        step(optimizer)
        yield [p.detach() for p in parameters_of(optimizer)]


def step_with_a_new_plan(optimizer):
    optimizer.engine.drop_plan()
    optimizer.step()


@pytest.mark.filterwarnings("ignore:nearone.*skipped")
@pytest.mark.parametrize("seed", range(22, 34))
def test_random_changes_between_steps(seed):
    runs = (
        run(nearone.AdamW, lambda optimizer: optimizer.step(), seed),
        run(nearone.AdamW, step_with_a_new_plan, seed),
        run(torch.optim.AdamW, step_in_torch, seed),
    )
    for kept, replanned, theirs in zip(*runs, strict=True):
        assert_near(kept, theirs)
        assert_same(kept, replanned)
