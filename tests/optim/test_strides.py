"""CPU tensors with odd strides stay in the compiled loop."""

import pytest
import torch
from support.pairs import assert_same, parameters, set_gradients, snapshot
from torch.nn import Parameter

import nearone

SHAPES = [(700, 400), (3, 5)]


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


ODD_GRADIENTS = {
    "transposed": lambda g: g.T.contiguous().T,
    "strided": lambda g: g.repeat_interleave(2, dim=1)[:, ::2],
    "expanded": lambda g: g[:1].expand_as(g),
    "in a graph": lambda g: g.requires_grad_().T.contiguous().T,
}


@pytest.mark.parametrize("odd", ODD_GRADIENTS.values(), ids=ODD_GRADIENTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_odd_gradient_stays_in_the_fused_call(odd, dtype, eager_positions):
    outcomes = []
    for lay_out in torch.Tensor.contiguous, lambda g: g:
        optimizer, plans = nearone.AdamW(params := parameters(SHAPES, dtype)), []
        for step in range(3):
            set_gradients(params, step)
            given = [lay_out(odd(p.grad)) for p in params]
            params[0].grad, params[1].grad = given
            optimizer.step()
            plans.append(optimizer.engine.plan)
            assert all(p.grad is g for p, g in zip(params, given, strict=True))
        assert plans[0] is plans[-1]
        outcomes.append(snapshot(optimizer))
    assert_same(*outcomes)
    assert not eager_positions


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p: p.grad.untyped_storage().resize_(0), "freed"),
        (lambda p: setattr(p.grad, "data", torch.ones(1, 4)), "backward pass again"),
        (lambda p: setattr(p, "grad", p.grad.to_sparse()), "sparse"),
    ],
    ids=["freed", "broadcastable", "sparse"],
)
def test_bad_gradient_in_the_place_of_an_odd_one_raises_before_any_change(spoil, message):
    optimizer = nearone.Adam(params := parameters([(4, 4)]))
    params[0].grad = torch.ones(4, 4).T
    optimizer.step()
    before = snapshot(optimizer)
    spoil(params[0])
    with pytest.raises(RuntimeError, match=message):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_backward_on_stale_weights_raises_when_only_the_gradient_is_odd(shape):
    (weights,) = parameters([shape])
    stale = (weights * weights).sum()
    weights.grad = torch.ones(shape[::-1]).T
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
