"""`steps_needed` against a scan of every step."""

from dataclasses import replace
from math import inf

import numpy as np
import pytest
from theory.random_inputs import MEASURES, NAMES, random_constants, random_settings

from nearone.theory import Constants, Settings, corollary, steps_needed, theorem

UNIT = Constants(D=1, D_tilde=1, G=1, B=1, M=1, v_min=1, d=1)


def scan(name, constants, settings, steps, **keywords):
    return {k: theorem(name, constants, settings, k, **keywords).total for k in steps}


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("name", NAMES)
def test_first_step_matches_a_scan(name, measure):
    rng = np.random.default_rng(3)
    for printed in (False, True):
        problem = name, random_constants(rng), random_settings(rng, name)
        keywords = {"measure": measure, "printed": printed}
        totals = scan(*problem, range({"3.1": 0, "3.2": 2}.get(name, 1), 300), **keywords)
        for precision in (max(totals.values()), totals[37], totals[211] * (1 + 1e-9)):
            needed = steps_needed(*problem, precision, **keywords)
            assert needed.steps == min(k for k in totals if totals[k] <= precision)
            assert needed.floor <= min(totals.values())


@pytest.mark.parametrize(
    ("name", "settings", "keywords"),
    [
        ("3.1", Settings(1, 0.9, 0.999), {}),
        ("3.1", Settings(1, 0.99, 0.9999), {}),
        (
            "3.2",
            Settings(300, lr_power=3, beta1_power=2.2, beta2_power=1),
            {"measure": "gradient", "printed": True},
        ),
    ],
)
def test_a_bound_that_dips_and_rises(name, settings, keywords):
    totals = scan(name, UNIT, settings, range(2, 1500), **keywords)
    floor = min(totals.values())
    for precision in (floor, floor * 1.001):
        within = [k for k in totals if totals[k] <= precision]
        assert 2 < within[0] <= within[-1] < 1499
        needed = steps_needed(name, UNIT, settings, precision, **keywords)
        assert needed == (within[0], floor, within[-1])
    assert steps_needed(name, UNIT, settings, floor * 0.999, **keywords) == (None, floor, None)


def test_the_floor_of_a_falling_bound_is_approached_and_never_reached():
    problem = "3.5", UNIT, Settings(0.1, beta1=0.5)
    assert steps_needed(*problem, 2.0) == (None, 2.0, None)  # C3 + C4 = 1 + 1
    steps, _, last = steps_needed(*problem, 2.001)
    assert theorem(*problem, steps).total <= 2.001 < theorem(*problem, steps - 1).total
    assert steps > 10**10
    assert last is None


def test_the_floor_of_theorem_3_2_is_its_corollary():
    problem = "3.2", UNIT, Settings(0.1)
    assert steps_needed(*problem, 0.5) == (None, corollary(*problem).total, None)


def test_an_infinite_bound_never_gets_there():
    assert steps_needed("3.4", replace(UNIT, v_min=0), Settings(0.1), 1e9) == (None, inf, None)


def test_too_many_steps_is_not_reported_as_never():
    with pytest.raises(ValueError, match="takes over 1e\\+300 steps"):
        steps_needed("3.5", UNIT, Settings(1, lr_power=1e-4), 0.5)


def test_precision_must_be_positive():
    with pytest.raises(ValueError, match="precision must be"):
        steps_needed("3.5", UNIT, Settings(1), 0)
