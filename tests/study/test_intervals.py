"""Intervals and verdicts, against SciPy."""

import math
from dataclasses import astuple

import numpy as np
import pytest
from scipy import special

from nearone.study.claims import Change
from nearone.study.design import Design
from nearone.study.intervals import compare, mean_interval


def student(values):
    error = np.std(values, ddof=1) / math.sqrt(len(values))
    return np.mean(values) + np.array([0, -1, 1]) * special.stdtrit(len(values) - 1, 0.975) * error


@pytest.mark.parametrize("count", [2, 3, 8, 500])
def test_interval_is_students(count):
    values = np.random.default_rng(count).normal(size=count)
    assert astuple(mean_interval(values)) == pytest.approx(student(values), rel=1e-5)


def test_pairing_finds_a_change_far_below_the_spread_of_seeds():
    before = np.array([1.0, 10.0, 100.0, 1000.0])
    factors = np.array([0.9, 0.91, 0.89, 0.9])
    found = compare(before, before * factors)
    assert (found.verdict, found.is_ratio) == ("better", True)
    assert astuple(found.change) == pytest.approx(np.exp(student(np.log(factors))))
    assert compare(before * factors, before).verdict == "worse"


def test_values_that_are_not_positive_keep_their_sign():
    found = compare([-1.0, -2.0, 0.0], [-2.0, -3.1, -0.9])
    assert (found.verdict, found.is_ratio) == ("better", False)
    assert astuple(found.change) == pytest.approx(student([-1.0, -1.1, -0.9]))


def test_no_effect_gets_a_verdict_one_time_in_twenty():
    draws = np.random.default_rng(0).lognormal(size=(2000, 2, 8))
    decided = np.mean([compare(*pair).verdict != "unclear" for pair in draws])
    assert 0.035 < decided < 0.065
    assert compare([1.0, 2.0], [1.0, 2.0]).verdict == "unclear"


@pytest.mark.parametrize(
    ("before", "after", "verdict"),
    [
        ([1.0, 2.0], [math.inf, math.inf], "worse"),
        ([math.inf, math.inf], [1.0, 2.0], "better"),
        ([1.0, 2.0], [0.1, math.inf], "unclear"),
        ([math.inf, math.inf], [math.inf, math.inf], "unclear"),
    ],
)
def test_divergence_decides_only_if_it_is_all_on_one_side(before, after, verdict):
    found = compare(before, after)
    assert (found.verdict, found.change) == (verdict, None)


@pytest.mark.parametrize(
    ("factors", "measures", "loss"),
    [
        ({"momentum": 0.5, "gradient": 1, "training loss": 2}, "supported", "contradicted"),
        ({"momentum": 0.5, "late gradient": 2, "validation loss": 0.5}, "mixed", "unclear"),
        ({"late momentum": 2, "training loss": 2, "retuned loss": 0.5}, "contradicted", "mixed"),
    ],
)
def test_a_claim_stands_by_its_verdicts(factors, measures, loss):
    effects = {name: compare([1, 2], [factor, 2 * factor]) for name, factor in factors.items()}
    change = Change("", "", Design().trial(), Design().trial(), effects)
    assert (change.on_measures, change.on_loss) == (measures, loss)
