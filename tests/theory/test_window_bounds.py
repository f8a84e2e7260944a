"""The general and lean bounds against their definitions."""

import json
from dataclasses import asdict
from math import inf, nan

import numpy as np
import pytest

from nearone.theory import Constants, Window, general, lean

CONSTANTS = Constants(D=2, D_tilde=1.5, G=3, B=7, M=4, v_min=0, d=6, variance=32, batch_size=2)
D, D_TILDE, G, B, S, DIMENSION = 2, 1.5, 3, 7, 5, 6
STEPS = {
    "beta1": np.array([0.5, 0.8, 0.9]),
    "w_min": np.array([1.0, 2.0, 2.5]),
    "w_max": np.array([3.0, 4.0, 6.0]),
    "w_rise": np.array([11.0, 6.0, 3.0]),
    "decay": np.zeros(3),
}


def window_of(**changes):
    window = Window()
    window.add(**{**STEPS, **changes})
    return window


def test_general_bound_matches_its_definition():
    beta, low, high = STEPS["beta1"], STEPS["w_min"], STEPS["w_max"]
    shared = {
        "T1": np.mean(D * S * np.sqrt(high / low) / beta),
        "T2": np.mean(S**2 / (2 * beta * low)),
        "T3": np.mean(D * G * (1 - beta) / beta),
    }
    momentum = {**shared, "T4": np.mean((1 - beta) * D * (B + S))}
    gradient = {**shared, "T5": np.mean((1 / beta + 2 * (1 - beta)) * D * (B + S))}
    monotone = {**momentum, "T1": DIMENSION * D_TILDE * 6.0 / (2 * 0.9 * 3)}
    assert dict(general(CONSTANTS, window_of(), "momentum")) == pytest.approx(momentum)
    assert dict(general(CONSTANTS, window_of(), "gradient")) == pytest.approx(gradient)
    assert dict(general(CONSTANTS, window_of(), monotone=True)) == pytest.approx(monotone)


def test_lean_bound_matches_its_definition():
    L1, L2, r = D_TILDE * 20 / (2 * 3), np.mean(S**2 / (2 * STEPS["w_min"])), 0.8 / 0.2
    assert dict(lean(CONSTANTS, window_of())) == pytest.approx({"L1": L1, "L2": L2})
    decayed = lean(CONSTANTS, window_of(decay=[0.1, 0.2, 0.6]), reference_norm=3)
    assert dict(decayed) == pytest.approx({"L1": L1, "L2": 2 * L2, "L_decay": 0.3 * 3**2 / 4})
    gradient = lean(CONSTANTS, window_of(beta1=[0.8] * 3), "gradient")
    expected = {"L1": L1, "L2": (1 + 2 * r) * L2, "L_lag": 2 * r * D * S / 3}
    assert dict(gradient) == pytest.approx(expected)


def test_window_resumes_from_plain_data():
    window = Window()
    for part in (slice(0, 1), slice(1, 3), slice(3, 3)):
        window.add(**{name: column[part] for name, column in STEPS.items()})
        assert {type(value) for value in asdict(window).values()} == {int, float}
        window = Window(**json.loads(json.dumps(asdict(window))))
    assert asdict(window) == pytest.approx(asdict(window_of()))


@pytest.mark.parametrize("bound", [general, lean])
def test_a_zero_denominator_gives_infinity(bound):
    assert bound(CONSTANTS, window_of(w_min=[0, 0, 1], w_max=[0, 1, 1])).total == inf


@pytest.mark.parametrize(
    ("bound", "changes", "keywords", "reason"),
    [
        (general, {"beta1": [0, 0.5, 0.5]}, {}, "divides by beta1"),
        (general, {"decay": [0, 0.1, 0]}, {}, "does not cover weight decay"),
        (general, {"w_rise": [11, 20, 20]}, {"monotone": True}, "never grow"),
        (general, {"w_max": [3, nan, 6]}, {}, "finite gradients, which 1 of the 3"),
        (lean, {"w_min": [inf, 1, 1], "w_max": [inf, 1, 1]}, {}, "learning rate above 0"),
        (lean, {"decay": [0.1, -0.1, inf]}, {}, "below 1, which 2 of the 3"),
        (lean, {}, {"measure": "gradient"}, "beta1 is constant"),
        (lean, {"decay": [0.1] * 3}, {"measure": "gradient"}, "only the momentum measure"),
        (lean, {}, {"reference_norm": -1}, "reference_norm must be"),
        (lean, {name: [] for name in STEPS}, {}, "no step to bound"),
    ],
)
def test_a_window_outside_the_derivation_gets_a_reason(bound, changes, keywords, reason):
    window = window_of(**changes)
    with pytest.raises(ValueError, match=reason):
        bound(CONSTANTS, window, **keywords)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"decay": [0.0]}, "one entry a step"),
        ({"beta1": [0.5, 1.5, 0.5]}, "beta1 must lie"),
        ({"w_min": [9, 1, 1]}, "w_min <= w_max"),
    ],
)
def test_malformed_steps_are_refused_and_change_nothing(changes, message):
    window = window_of()
    with pytest.raises(ValueError, match=message):
        window.add(**{**STEPS, **changes})
    assert window == window_of()
