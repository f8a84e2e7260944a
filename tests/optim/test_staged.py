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
