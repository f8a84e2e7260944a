"""Long runs against torch and against the paper, and the cases where the paper goes wrong."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import loops
from support.pairs import Pair, parameters, widened
from support.variants import Variant
from torch.nn import Parameter

import nearone


def descend(optimizer, p, steps):
    """Minimise a noisy quadratic, so that each step's error feeds into the next gradient."""
    noise = torch.randn(steps, len(p), generator=torch.Generator().manual_seed(1))
    curvature = torch.logspace(-2, 1, len(p))
    for sample in noise:
        p.grad = (curvature * p.detach() + sample).to(p.dtype)
        optimizer.step()
    return p.detach()


def assert_long_run_matches(variant, steps):
    (start,) = parameters([(24,)])
    twin = Parameter(widened(start))
    expected = descend(variant.reference([twin]), twin, steps)
    for dtype, tolerance in (torch.float64, 1e-8), (torch.float32, 5e-5):
        p = Parameter(start.detach().to(dtype, copy=True))
        actual = descend(variant.build([p]), p, steps)
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance)


def test_thousands_of_steps_match_the_reference(variant):
    if variant.settings.get("maximize"):
        variant = Variant("", variant.cls, {**variant.settings, "maximize": False}, variant.loop)
    assert_long_run_matches(variant, 2000)


@pytest.mark.parametrize("theorem", ["3.1", "3.2", "3.3", "3.4", "3.5", "3.6"])
def test_each_schedule_matches_a_plain_loop(theorem):
    """7000 steps, since the rising β2 of Theorem 3.4 is 1 in float32 from step 5793."""
    keywords = nearone.theorem_settings(theorem)
    assert_long_run_matches(Variant(theorem, nearone.Adam, keywords, loops.algorithm_1), 7000)


@pytest.mark.parametrize("betas", [(0.9, 1 - 1e-9), (1 - 1e-8, 1 - 1e-9)])
def test_betas_that_are_one_in_float32(betas, backend):
    steps = 30 if backend == "triton" else 1000
    assert_long_run_matches(Variant("", nearone.Adam, {"betas": betas, "lr": 1e-4}), steps)


def test_zero_beta2_forgets_a_huge_gradient_exactly(backend):
    pair = Pair(Variant("", nearone.Adam, {"betas": (0.0, 0.0)}))
    pair.run(1, alter=lambda: pair.params[0].grad.mul_(1e8))
    pair.run(2)


@pytest.mark.parametrize("backend", ["fused", "eager"], indirect=True)
def test_decay_too_small_for_one_minus_it_in_float32(backend):
    """αλ is 2e-8, so 1 - αλ rounds to 1. The weights' other movement dithers the rounding."""
    results = []
    for decay in (0.0, 2e-5):
        (p,) = parameters([(20_000,)])
        p.data.fill_(1.5)
        pair = Pair(Variant("", nearone.AdamW, {"lr": 1e-3, "weight_decay": decay}), [p])
        pair.run(100)
        results.append(p.double().mean().item())
    assert results[0] - results[1] == pytest.approx(100 * 2e-8 * 1.5, rel=0.05)


@pytest.mark.filterwarnings("ignore:nearone")
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    betas=st.tuples(st.floats(0, 0.999), st.floats(0, 0.99999)),
    lr_power=st.floats(0, 1),
    beta1_power=st.none() | st.floats(0.05, 1.5),
    beta2_power=st.none() | st.floats(0.05, 1.9),
    maximum=st.sampled_from(["monotone", "amsgrad"]),
    eps=st.sampled_from([0, 1e-8, 0.1]),
    weight_decay=st.sampled_from([0, 0.1]),
)
def test_any_mix_of_schedules_matches_a_plain_loop(maximum, **keywords):
    variant = Variant("", nearone.AdamW, {maximum: True, **keywords}, loops.algorithm_1)
    Pair(variant, parameters([(19,)], torch.float64)).run(20)


def test_reddis_counterexample():
    """The gradient is 1010 with probability 0.01, else -10: positive on average, so -1 is best."""

    def mean_position(**keywords):
        p = torch.zeros(2048)  # independent copies of the problem
        p.grad = torch.zeros_like(p)
        # The rate falls as 1/√k, as in Reddi's experiment, so the start is soon forgotten.
        optimizer = nearone.Adam([p], lr=3, lr_power=0.5, betas=(0.9, 0.99), **keywords)
        position, gradient, generator = p.numpy(), p.grad.numpy(), np.random.default_rng(0)
        for _ in range(40_000):
            gradient[:] = np.where(generator.random(len(p), np.float32) < 0.01, 1010, -10)
            optimizer.step()
            position.clip(-1, 1, out=position)
        return position.mean()

    assert mean_position() > 0.7
    assert mean_position(monotone=True) < -0.1


def test_rising_beta2_explodes_without_a_maximum_and_is_refused():
    """Erratum E4."""

    def largest_second_move(build):
        (p,) = parameters([(100_000,)], torch.float64)
        optimizer = build([p])
        for gradient in parameters([p.shape] * 2, torch.float64, seed=1):
            before, p.grad = p.detach().clone(), gradient.detach()
            optimizer.step()
        return (p - before).abs().max().item()

    rising = {"lr": 1.0, "beta2_power": 1.0}
    assert largest_second_move(lambda ps: loops.Loop(ps, loops.algorithm_1, **rising)) > 1000
    assert largest_second_move(lambda ps: nearone.Adam(ps, monotone=True, **rising)) <= 1
    with pytest.raises(ValueError, match="needs monotone=True"):
        nearone.Adam(parameters(), **rising)
