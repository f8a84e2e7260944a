import math

import pytest
import torch
from support.pairs import assert_same, parameters, set_gradients, snapshot, train, widened
from torch.nn import Parameter

HALVES = [torch.bfloat16, torch.float16]


def vectors(optimizer):
    """The state's, less its copies of the weights, whose dtypes have tests of their own."""
    entries = (entry for state in optimizer.state.values() for entry in state.items())
    return [value for key, value in entries if value.dim() and key not in ("ema", "z")]


@pytest.mark.parametrize(
    ("dtype", "state_dtype"),
    [(torch.bfloat16, None), (torch.float16, None), (torch.float32, torch.bfloat16)],
    ids=str,
)
def test_updates_below_the_spacing_add_up_as_in_float64(variant, dtype, state_dtype):
    """Each step is far too small for rounding to nearest. The mean must follow all the same."""
    p, twin = Parameter(torch.ones(20_000, dtype=dtype)), Parameter(torch.ones(1).double())
    ours, theirs = (
        variant.build([p], lr=2e-4, state_dtype=state_dtype),
        variant.reference([twin], lr=2e-4),
    )
    for step in range(30):
        p.grad = torch.full_like(p, 1 + step % 3 / 2)
        twin.grad = widened(p.grad[:1])
        ours.step()
        theirs.step()
    standard_error = p.double().std().item() / math.sqrt(len(p))
    moved, expected = p.double().mean().item() - 1, twin.item() - 1
    assert abs(expected) > 10 * standard_error
    assert abs(moved - expected) < 4 * standard_error + 0.002 * abs(expected)


@pytest.mark.parametrize(
    ("dtype", "state_dtype", "expected"),
    [
        (torch.bfloat16, None, torch.bfloat16),
        (torch.float16, None, torch.float32),
        (torch.float16, torch.bfloat16, torch.bfloat16),
        (torch.float64, torch.bfloat16, torch.bfloat16),
    ],
    ids=str,
)
def test_state_dtype(variant, dtype, state_dtype, expected, backend, eager_positions):
    optimizer = variant.build(parameters(dtype=dtype), state_dtype=state_dtype)
    train(optimizer, range(2))
    assert {vector.dtype for vector in vectors(optimizer)} <= {expected}
    assert bool(eager_positions) == (backend == "eager")


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_zero_gradient_leaves_the_weights_unchanged(variant, dtype):
    (p,) = parameters([(5000,)], dtype)
    p.data[:4] = torch.tensor([0.0, 6e-8, -3e-5, 1.0])
    start, p.grad = p.detach().clone(), torch.zeros_like(p)
    optimizer = variant.build([p], weight_decay=0)
    for _ in range(3):
        optimizer.step()
    assert_same(p.detach(), start)


@pytest.mark.core
def test_float16_gradients_whose_squares_underflow(variant):
    p, twin = Parameter(torch.zeros(4000).half()), Parameter(torch.zeros(1).double())
    p.grad = torch.full_like(p, 1e-4)
    twin.grad = widened(p.grad[:1])
    variant.build([p]).step()
    variant.reference([twin]).step()
    assert p.double().mean().item() == pytest.approx(twin.item(), rel=0.005)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_rounding_is_reproducible_and_leaves_torchs_generator_alone(variant, dtype, set_threads):
    results = []
    for threads in (1, 3):
        set_threads(threads)
        torch.manual_seed(threads)
        before = torch.get_rng_state()
        optimizer = variant.build(parameters([(40_000,), (5,)], dtype))
        train(optimizer, range(2))
        assert torch.equal(torch.get_rng_state(), before)
        results.append(snapshot(optimizer))
    assert_same(*results)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_nan_is_not_rounded_away(variant, dtype):
    params = parameters([(999,)], dtype)
    set_gradients(params, 0)
    params[0].grad.view(torch.int16).fill_(0x7FFF)  # the NaN with the largest payload
    variant.build(params).step()
    assert params[0].isnan().all()
