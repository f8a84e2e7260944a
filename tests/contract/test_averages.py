import pytest
import torch
from support.pairs import assert_near, assert_same, parameters, snapshot, train, widened
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import nearone


def test_average_equals_torchs_and_leaves_the_run_alone(variant):
    model = nn.ParameterList(parameters())
    optimizer = variant.build(model.parameters(), ema_decay=0.8)
    plain = variant.build(others := parameters())
    theirs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8))
    for seed in range(5):
        train(optimizer, [seed])
        theirs.update_parameters(model)
        with optimizer.averaged():
            assert_near(model, theirs.module)
    train(plain, range(5))
    assert_same(list(model), others)


@pytest.mark.parametrize("power", [0, 6.94])
def test_power_average_weighs_each_step_as_its_formula_says(power):
    (p,) = parameters([(9,)], torch.float64)
    optimizer, path = nearone.SGD([p], lr=0.1, ema_power=power), []
    for seed in range(8):
        train(optimizer, [seed])
        path.append(widened(p))
    shares = (torch.arange(9.0, dtype=torch.float64) / 8).pow(power + 1).diff()
    with optimizer.averaged():
        assert_near([p], [shares @ torch.stack(path)])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_average_of_16_bit_weights_is_that_of_float64(dtype):
    (p,) = parameters([(500,)], dtype)
    optimizer = nearone.AdamW([p], lr=0.05, ema_decay=0.999)
    train(optimizer, [0])
    expected = widened(p)
    for _ in range(10):
        train(optimizer, [0])
        expected.lerp_(widened(p), 0.001)
    assert_near([optimizer.state[p]["ema"]], [expected])


def test_skipped_step_leaves_the_average_alone():
    optimizer = nearone.AdamW(params := parameters(), ema_decay=0.5, max_grad_norm=1.0)
    train(optimizer, range(2))
    before = snapshot(optimizer)
    params[0].grad[0] = torch.inf
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_rows_that_a_sparse_gradient_leaves_out_are_averaged_too():
    p = nn.Parameter(torch.zeros(2))
    optimizer = nearone.SGD([p], lr=1.0, ema_decay=0.5)
    for gradient in torch.tensor([[0.0, 1.0], [4.0, 0.0], [0.0, 1.0]]):
        p.grad = gradient.to_sparse()
        optimizer.step()
    assert optimizer.state[p]["ema"].tolist() == [-3.0, -1.5]
