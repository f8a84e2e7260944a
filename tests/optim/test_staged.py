"""CPU tensors with odd strides go through the compiled loop, a slice at a time."""

import pytest
import torch
from support.pairs import assert_same, parameters, set_gradients, snapshot
from torch.nn import Parameter

import nearone

SHAPES = [(700, 400), (3, 5)]  # the first takes three slices


def strided(params):
    return [Parameter(p.detach().repeat_interleave(2, dim=1)[:, ::2]) for p in params]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_weights_and_measures_do_not_depend_on_the_strides(dtype):
    outcomes = []
    for params in parameters(SHAPES, dtype), strided(parameters(SHAPES, dtype)):
        optimizer = nearone.AdamW(params)
        with nearone.Monitor(optimizer, level="full") as monitor:
            for step in range(3):
                set_gradients(params, step)
                optimizer.step()
        outcomes.append((snapshot(optimizer), monitor.measure("gradient")))
    (dense, dense_measure), (odd, odd_measure) = outcomes
    assert_same(odd, dense)
    assert odd_measure == pytest.approx(dense_measure, rel=1e-9)


def test_backward_on_stale_weights_raises_when_only_the_gradient_is_odd():
    (weights,) = parameters([(4, 4)])
    stale = (weights * weights).sum()
    weights.grad = torch.ones(4, 4).T
    nearone.Adam([weights]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_table_that_grows_under_a_monitor_raises_before_it_changes():
    (table,) = parameters([(10, 8)])
    optimizer = nearone.SGD([table])
    with nearone.Monitor(optimizer, level="full"):
        table.grad = torch.ones(10, 8).to_sparse(1)
        optimizer.step()
        small, table.grad = table.data, None
        table.data = torch.zeros(10_000, 8)
        table.grad = torch.ones(10_000, 8).to_sparse(1)
        with pytest.raises(ValueError, match="resized"):
            optimizer.step()
        assert not table.any()
        table.data = small


def test_float8_gradient_is_widened():
    narrow, wide = (parameters([(8,)])[0] for _ in range(2))
    narrow.grad_dtype, wide.grad = None, torch.arange(8.0)
    narrow.grad = wide.grad.to(torch.float8_e4m3fn)
    nearone.Adam([narrow, wide]).step()
    torch.testing.assert_close(narrow, wide)
