"""The evidence for the errata in docs/theory.md."""

import itertools
import math
from dataclasses import replace

import numpy as np
import pytest
from theory.plain_adam import adam, power_schedule
from theory.random_inputs import MEASURES, NAMES, random_constants, random_settings

from nearone.theory import Constants, Settings, cauchy_schwarz, corollary, theorem

UNIT = Constants(D=1, D_tilde=1, G=1, B=1, M=1, v_min=1, d=1)


def run_with(settings, gradient, last_step, start=(1.0,), **keywords):
    return adam(gradient, start, last_step, power_schedule(settings), **keywords)


def test_e1_the_printed_step_term_is_below_the_sum_it_should_bound():
    def mean_power(p, K):
        return np.mean(np.arange(1.0, K + 1) ** -p)

    def claimed(p, K, printed):
        # With these constants the term is twice the claimed bound on the mean of k^-p.
        return theorem("3.5", UNIT, Settings(1, 0.5, lr_power=p), K, printed=printed)["D2_bar"] / 2

    assert next(K for K in range(1, 99) if mean_power(0.75, K) > claimed(0.75, K, True)) == 8
    assert mean_power(0.9, 1000) == pytest.approx(0.0105, abs=5e-5)
    assert claimed(0.9, 1000, True) == pytest.approx(0.0040, abs=5e-5)
    for p, K in itertools.product((0.1, 0.5, 0.75, 0.99), (1, 8, 1000, 100_000)):
        assert mean_power(p, K) <= claimed(p, K, False)


def test_e2_only_the_corrected_d5_has_the_corollarys_limit():
    problem = "3.2", replace(UNIT, B=0), Settings(1, beta1_power=0.5)  # D (B + S) = 1
    printed = theorem(*problem, 100, "gradient", printed=True)
    assert printed["D4"] + printed["D5"] == pytest.approx(0.335, abs=5e-4)
    assert theorem(*problem, 100, "gradient")["D5"] == pytest.approx(1.311, abs=5e-4)
    limit = corollary(*problem, "gradient")["D5"]
    assert theorem(*problem, 10**20, "gradient")["D5"] == pytest.approx(limit)
    assert theorem(*problem, 10**20, "gradient", printed=True)["D5"] < 1e-6 * limit


def test_e3_theorem_3_2_starts_at_step_two():
    with pytest.raises(ValueError, match="at least 2, got 1"):
        theorem("3.2", UNIT, Settings(1), 1)


def test_e6_one_zero_in_the_first_gradient_makes_the_bound_infinite():
    gradients, settings = iter([np.array([1.0, 0.0])] + [np.ones(2)] * 9), Settings(0.01)
    run = run_with(settings, lambda _: next(gradients), 9, start=(1, 1), eps=1e-8)
    assert theorem("3.1", run.constants(0.0), settings, 9).total == math.inf


@pytest.mark.parametrize(("b2", "share", "frozen_at"), [(1, 0.55, 5793), (0.5, 0.17, 104_139)])
def test_e7_the_scheduled_beta2_freezes_v(b2, share, frozen_at):
    k = np.arange(2.0, 10**6 + 1)
    beta2 = (1 - k**-b2) ** (1 / (k + 1))
    assert beta2.prod() == pytest.approx(share, abs=5e-3)
    assert k[np.argmax(beta2.astype(np.float32) == 1)] == frozen_at


@pytest.mark.parametrize("monotone", [False, True])
def test_e8_theorem_3_3_is_false_without_condition_1_9(monotone):
    lr, beta, K = 2e-4, 0.95, 200_000
    theta, g, m, v, v_hat = 1.0, 1.0, 0.0, 0.0, 0.0
    total, D, v_min, gradient_at = 0.0, 1.0, math.inf, {}
    for k in range(K + 1):
        g = -0.1 if theta < 0.95 else 1.0 if theta > 1 else g
        # No point gets two gradients, so some C¹ function has exactly this run.
        assert gradient_at.setdefault(theta, g) == g
        m, v, c = beta * m + (1 - beta) * g, beta * v + (1 - beta) * g * g, 1 - beta ** (k + 1)
        v_hat = max(v_hat, v / c) if monotone else v / c
        total += m * theta if k else 0.0
        theta -= lr * m / (c * math.sqrt(v_hat))
        D, v_min = max(D, abs(theta)), min(v_min, v)
    constants = replace(UNIT, D=D, D_tilde=D * D, v_min=v_min)
    bound = theorem("3.3", constants, Settings(lr, beta, beta), K, printed=True).total
    if monotone:
        assert total / K < bound
    else:
        assert (total / K, bound) == pytest.approx((0.361, 0.233), abs=5e-4)


def test_e9_one_runs_constants_do_not_bound_the_expectation():
    settings, expectation, outcomes = Settings(1e-3), 0.0, {0.001: 0.999, 999.001: 0.001}
    for draws in itertools.product(outcomes, repeat=11):
        noise = iter(draws)
        run = run_with(settings, lambda theta, noise=noise: next(noise) * theta, 10)
        chance = math.prod(outcomes[draw] for draw in draws)
        expectation += chance * run.measure("momentum", 0.0)[10]
        if chance > 0.5:
            usual = chance, theorem("3.1", run.constants(0.0), settings, 10).total
    assert usual == pytest.approx((0.989, 0.0066), rel=1e-2)
    assert expectation == pytest.approx(0.677, abs=5e-4)


@pytest.mark.parametrize("name", NAMES)
def test_e10_most_bounds_never_beat_cauchy_schwarz(name):
    rng, single_step = np.random.default_rng(4), name in ("3.1", "3.2")
    for _, measure in itertools.product(range(50), MEASURES if single_step else ["gradient"]):
        problem = name, random_constants(rng), random_settings(rng, name)
        baseline = cauchy_schwarz(problem[1], measure).total
        assert theorem(*problem, int(10 ** rng.uniform(1, 15)), measure).total >= baseline
        if single_step:
            assert corollary(*problem, measure).total >= baseline


@pytest.mark.parametrize(("beta1", "beats"), [(0.707, False), (0.708, True)])
def test_e10_the_momentum_bounds_need_beta1_above_0_707(beta1, beats):
    bound = theorem("3.5", UNIT, Settings(1, beta1), 10**30)
    assert (bound.total < cauchy_schwarz(UNIT).total) == beats


def test_e11_c2_rises_with_beta2_along_the_same_path():
    paths, terms = [], []
    for beta2 in (0.9, 0.99, 0.999):
        settings = Settings(1e-3, beta2=beta2)
        run = run_with(settings, np.ones_like, 1000)
        paths.append(run.theta)
        terms.append(theorem("3.1", run.constants(0.0), settings, 1000)["C2"])
    assert np.ptp(paths, axis=0).max() < 1e-12
    assert terms == pytest.approx([0.0018, 0.0056, 0.0140], abs=5e-5)


def test_e12_the_measure_can_be_negative_and_small_does_not_mean_close():
    usual, heavy = (run_with(Settings(0.1, beta1), lambda x: x, 2000) for beta1 in (0.9, 0.999))
    measure = usual.measure("momentum", 0.0)
    assert np.mean(measure[1000:] < 0) > 0.25
    assert heavy.measure("momentum", 0.0)[1:].mean() < measure[1:].mean() / 5
    assert np.mean(heavy.theta[1:] ** 2) > 5 * np.mean(usual.theta[1:] ** 2)


def test_e13_epoch_shuffling_biases_the_minibatch_measure():
    minibatch = full = 0.0
    for order in ([1, -1], [-1, 1]):
        run = run_with(Settings(0.1), lambda x, order=order: x + order.pop(), 1, start=(0.0,))
        minibatch += run.measure("gradient", 0.0)[1] / 2
        full += run.theta[1, 0] ** 2 / 2
    assert (minibatch, full) == pytest.approx((0.11, 0.01))


def test_e15_b1_above_one_stalls_on_a_constant_slope():
    settings = Settings(1, lr_power=2, beta1_power=1.5, beta2_power=1)
    theta = run_with(settings, np.ones_like, 2000).theta[:, 0]
    # Steps shrink like k^-2 here, so each doubling of k adds half the travel of the one before.
    assert (theta[1000] - theta[2000]) / (theta[500] - theta[1000]) == pytest.approx(0.5, abs=0.01)
