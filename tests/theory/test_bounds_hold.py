"""No bound is violated on random runs, with each run's own constants."""

import numpy as np
import pytest
from theory.plain_adam import adam, power_schedule
from theory.random_inputs import MEASURES, NAMES, random_settings

from nearone.theory import StepMean, cauchy_schwarz, general, lean, theorem


def random_problem(rng):
    """A noisy gradient that is linear, oscillating, a sign or constant, and a start."""
    d = rng.integers(1, 5)
    shape = rng.choice([lambda x: x, lambda x: np.sin(3 * x), np.sign, np.ones_like])
    scale, noise = 10 ** rng.uniform(-1, 1), 10 ** rng.uniform(-3, 0)
    return lambda x: scale * (shape(x) + noise * rng.normal(size=d)), rng.normal(size=d)


def references(rng, run):
    return 0.0, run.theta[0], run.theta[-1], 5 * rng.normal(size=run.theta.shape[1])


@pytest.mark.parametrize("name", NAMES)
def test_theorems_hold_and_are_relaxations_of_the_general_bound(name):
    rng = np.random.default_rng(NAMES.index(name))
    monotone, start = name not in ("3.1", "3.2"), 2 if name == "3.2" else 1
    for _ in range(20):
        settings, K = random_settings(rng, name), int(rng.integers(2, 120))
        run = adam(*random_problem(rng), K, power_schedule(settings), monotone=monotone)
        window = run.window(start)
        for reference in references(rng, run):
            constants = run.constants(reference)
            for measure in MEASURES:
                measured = run.measure(measure, reference)
                for printed in (False, True):
                    bound = theorem(name, constants, settings, K, measure, printed=printed)
                    assert (measured[1:].mean() if monotone else measured[K]) <= bound.total
                if monotone:
                    relaxed = theorem(name, constants, settings, K, measure)
                else:
                    mean = StepMean(name, settings)
                    mean.add(np.arange(start, K + 1))
                    relaxed = mean.terms(constants, measure)
                terms = general(constants, window, measure, monotone=monotone)
                assert measured[start:].mean() <= terms.total
                for term, larger in zip(terms.values(), relaxed.values(), strict=True):
                    assert term <= larger * (1 + 1e-9)


@pytest.mark.parametrize("case", ["constant beta1", "varying beta1", "weight decay"])
def test_window_bounds_hold_under_any_schedule(case):
    rng, closest = np.random.default_rng(7), 0.0
    for _ in range(150):
        K = int(rng.integers(1, 80))
        rates = 10 ** rng.uniform(-3, -0.3) * rng.uniform(rng.choice([0.1, 1]), 1, K + 1)
        spread = 10 ** rng.uniform(-2, 0) if case == "varying beta1" else 0
        beta1 = rng.uniform(0.01, 0.99) * (1 - spread * rng.random(K + 1))
        run = adam(
            *random_problem(rng),
            K,
            lambda k, rates=rates, beta1=beta1: (rates[k], beta1[k], 0.99),
            monotone=rng.random() < 0.5,
            eps=rng.choice([0, 1e-8, 1]),
            weight_decay=10 ** rng.uniform(-3, 0.2) if case == "weight decay" else 0,
        )
        start = rng.integers(0, K + 1)
        window = run.window(start)
        for reference in references(rng, run):
            constants, norm = run.constants(reference), np.linalg.norm(reference)
            for measure in MEASURES:
                bounds = [cauchy_schwarz(constants, measure)]
                if case != "weight decay":
                    bounds.append(general(constants, window, measure))
                measured = run.measure(measure, reference)[start:].mean()
                if case == "constant beta1" or measure == "momentum":
                    bounds.append(lean(constants, window, measure, reference_norm=norm))
                    closest = max(closest, measured / bounds[-1].total)
                assert measured <= min(bound.total for bound in bounds) * (1 + 1e-12)
    # Some run must come near the lean bound, or a wrong factor in it would go unseen.
    assert closest > 0.5
