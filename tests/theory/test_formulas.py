"""Each formula against a literal transcription of the paper."""

import json
from dataclasses import asdict, replace
from decimal import Decimal
from math import inf, sqrt

import numpy as np
import pytest
from theory.random_inputs import MEASURES, NAMES, random_constants, random_settings

from nearone import theory
from nearone.theory import Constants, Settings, StepMean, Terms, corollary, theorem

UNIT = Constants(D=1, D_tilde=1, G=1, B=1, M=1, v_min=1, d=1)


def as_printed(name, constants, settings, K, measure):
    """The paper has α = 1 in 3.2, 3.5 and 3.6; there α enters as it does in 3.4."""
    D, Dt, G, B, M, v, d, variance, b = asdict(constants).values()
    alpha, beta1, beta2, a, b1, b2 = asdict(settings).values()
    S2, k = variance / b + G**2, K
    if name == "3.2":
        terms = {
            "D1": D * M**0.25 * k**b1 / (v**0.25 * (k**b1 - 1)) * sqrt(S2),
            "D2": alpha / (2 * sqrt(v) * (k**b1 - 1) * k ** (a + b2 / 2 - 2 * b1)) * S2,
            "D3": 1 / (k**b1 - 1) * D * G,
            "D4": 1 / k**b1 * D * (B + sqrt(S2)),
        }
        if measure == "gradient":
            numerator = k ** (b1**2) + 2 * k**b1 - 2
            terms["D5"] = numerator / (k**b1 * (k**b1 - 1)) * D * (B + sqrt(S2))
        return terms
    terms, top = {}, d * Dt * sqrt(M)
    if name == "3.1":
        terms["C1"] = D * M**0.25 / (v**0.25 * beta1) * sqrt(S2)
        bottom = 2 * sqrt(v) * beta1 * (1 - beta1 ** (k + 1))
        terms["C2"] = alpha * sqrt(1 - beta2 ** (k + 1)) / bottom * S2
    elif name == "3.3":
        terms["C1_bar"] = top * (1 - beta1 ** (K + 1)) / (2 * alpha * beta1 * sqrt(1 - beta2) * K)
        terms["C2_hat"] = alpha / (2 * sqrt(v) * beta1 * (1 - beta1)) * S2
    elif name == "3.4":
        terms["C1_hat"] = top / (2 * alpha * beta1 * K ** (1 - b2 / 2))
        terms["C2_tilde"] = alpha / (sqrt(v) * beta1 * (1 - beta1) * K ** (b2 / 2)) * S2
    elif name == "3.5":
        terms["D1_bar"] = top / (2 * alpha * beta1 * sqrt(1 - beta2) * K ** (1 - a))
        terms["D2_bar"] = alpha / (sqrt(v) * beta1 * (1 - beta1) * K**a) * S2
    else:
        terms["D1_hat"] = top / (2 * alpha * beta1 * K ** (1 - (a + b2 / 2)))
        terms["D2_hat"] = alpha * S2 / (sqrt(v) * beta1 * (1 - beta1) * K ** (a + b2 / 2))
    terms["C3"] = (1 - beta1) / beta1 * D * G
    if measure == "momentum":
        terms["C4"] = (1 - beta1) * D * (B + sqrt(S2))
    else:
        terms["C5"] = (1 / beta1 + 2 * (1 - beta1)) * D * (B + sqrt(S2))
    return terms


def as_corrected(name, constants, settings, K, measure):
    terms = as_printed(name, constants, settings, K, measure)
    if "D5" in terms:
        u, lag = K**settings.beta1_power, constants.D * (constants.B + constants.S)
        del terms["D4"]
        terms["D5"] = (u**2 + 2 * u - 2) / (u * (u - 1)) * lag
    if name in ("3.4", "3.5", "3.6"):
        p = (settings.lr_power or 0) + (settings.beta2_power or 0) / 2
        terms[list(terms)[1]] /= 2 * (1 - p)
    return terms


@pytest.mark.parametrize("printed", [False, True])
@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("name", NAMES)
def test_theorem_matches_the_paper(name, measure, printed):
    rng = np.random.default_rng(0)
    for steps in (theory.paper.first_step(name), 3, 17, 1000, 10**6, 10**12):
        inputs = name, random_constants(rng), random_settings(rng, name), steps, measure
        expected = (as_printed if printed else as_corrected)(*inputs)
        terms = theorem(*inputs, printed=printed)
        assert list(terms) == list(expected)
        assert dict(terms) == pytest.approx(expected, rel=1e-10, abs=0)


@pytest.mark.parametrize("measure", MEASURES)
def test_corollaries_match_the_paper(measure):
    rng = np.random.default_rng(1)
    c, s = random_constants(rng), random_settings(rng, "3.1")
    S = sqrt(c.variance / c.batch_size + c.G**2)
    expected = as_printed("3.1", c, s, 0, measure)
    del expected["C2"]
    expected["C2_bar"] = s.lr / (2 * sqrt(c.v_min) * s.beta1) * S**2
    assert dict(corollary("3.1", c, s, measure)) == pytest.approx(expected)

    expected = {"D1": c.D * c.M**0.25 / c.v_min**0.25 * S}
    if measure == "gradient":
        expected["D5"] = c.D * (c.B + S)
    assert dict(corollary("3.2", c, random_settings(rng, "3.2"), measure)) == pytest.approx(
        expected
    )


def test_baselines_match_the_paper():
    c = replace(UNIT, D=2, G=3, variance=64, batch_size=4)
    assert theory.cauchy_schwarz(c, "momentum") == {"DS": 10}
    assert theory.cauchy_schwarz(c, "gradient") == {"DG": 6}

    L, G, gap, variance, b, alpha, beta2, eps, K = 3, 5, 7, 11, 13, 0.02, 0.99, 0.3, 170
    shared = {"L": L, "excess_loss": gap, "variance": variance, "steps": K}
    noise = (G * sqrt(1 - beta2) / eps**2 + L * alpha / (2 * eps**2)) * variance / b
    adam = theory.lipschitz_adam(**shared, G=G, batch_size=b, lr=alpha, beta2=beta2, eps=eps)
    assert adam.total == pytest.approx(2 * (sqrt(beta2) * G + eps) * (gap / (alpha * K) + noise))
    assert theory.lipschitz_sgd(**shared).total == pytest.approx(2 * L * gap / K + variance)


def test_powers_default_to_the_theorems():
    explicit = Settings(0.1, lr_power=0.25, beta2_power=0.5)
    assert theorem("3.6", UNIT, Settings(0.1), 9) == theorem("3.6", UNIT, explicit, 9)


def test_betas_close_to_one_keep_their_digits():
    beta1, beta2 = 1 - 3e-10, 1 - 7e-10
    c, q = 1 - Decimal(beta1) ** 11, 1 - Decimal(beta2) ** 11
    exact = float(q.sqrt() / (2 * Decimal(beta1) * c))
    assert theorem("3.1", UNIT, Settings(1, beta1, beta2), 10)["C2"] == pytest.approx(exact, 1e-13)


@pytest.mark.parametrize("changes", [{}, {"D": 0, "D_tilde": 0}, {"G": 0, "B": 0, "M": 0}])
@pytest.mark.parametrize("name", NAMES)
def test_zero_v_min_gives_infinity(name, changes):
    constants = replace(UNIT, v_min=0, **changes)
    assert theorem(name, constants, Settings(0.1, beta2=0), 5).total == inf
    if name in ("3.1", "3.2"):
        assert corollary(name, constants, Settings(0.1)).total == inf


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("name", ["3.1", "3.2"])
def test_step_mean_is_the_mean_of_the_steps_across_a_checkpoint(name, measure):
    rng = np.random.default_rng(2)
    constants, settings = random_constants(rng), random_settings(rng, name)
    mean = StepMean(name, settings)
    mean.add(np.arange(2, 30))
    mean.add(np.arange(0))
    mean = StepMean(**json.loads(json.dumps(asdict(mean))))
    mean.add(np.arange(30, 50))
    each = [as_corrected(name, constants, settings, k, measure) for k in range(2, 50)]
    expected = {term: np.mean([terms[term] for terms in each]) for term in each[0]}
    assert dict(mean.terms(constants, measure)) == pytest.approx(expected, rel=1e-10)


def test_terms_are_an_immutable_mapping():
    source = {"a": 1.0, "b": 3.0, "c": 2.0}
    terms = Terms(source)
    source["a"] = 9.0
    assert (terms.total, terms.dominant, len(terms)) == (6.0, "b", 3)
    with pytest.raises(TypeError):
        terms["a"] = 0.0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: replace(UNIT, D=-1), "D must be a number that is at least 0"),
        (lambda: replace(UNIT, B=float("nan")), "B must be .* finite, got nan"),
        (lambda: replace(UNIT, M="1"), "M must be a number"),
        (lambda: replace(UNIT, d=0), "d must be an integer of at least 1"),
        (lambda: Settings(0), "lr must be a number that is above 0"),
        (lambda: Settings(0.1, beta2=1), "beta2 must be .* below 1"),
        (lambda: theorem("3.7", UNIT, Settings(0.1), 5), "choose one of"),
        (lambda: theorem("3.3", UNIT, Settings(0.1, beta1=0), 5), "needs beta1 above 0"),
        (lambda: theorem("3.3", UNIT, Settings(0.1, lr_power=0.5), 5), "has no lr_power"),
        (lambda: theorem("3.5", UNIT, Settings(0.1, lr_power=1), 5), "needs a < 1"),
        (lambda: theorem("3.3", UNIT, Settings(0.1), 0), "at least 1, got 0"),
        (lambda: theorem("3.3", UNIT, Settings(0.1), 2.5), "must be an integer"),
        (lambda: theorem("3.3", UNIT, Settings(0.1), 10**400), "too large"),
        (lambda: theorem("3.3", UNIT, Settings(0.1), 5, "loss"), "'momentum' or 'gradient'"),
        (lambda: corollary("3.3", UNIT, Settings(0.1)), "choose '3.1' or '3.2'"),
        (lambda: StepMean("3.3", Settings(0.1)), "already bounds the mean"),
        (lambda: StepMean("3.2", Settings(0.1)).add([1, 2]), "from k = 2; leave out 1"),
        (lambda: StepMean("3.1", Settings(0.1)).terms(UNIT), "no step to bound yet"),
        (lambda: theory.lipschitz_sgd(L=0, excess_loss=1, variance=1, steps=1), "L must be"),
    ],
)
def test_bad_input_is_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
