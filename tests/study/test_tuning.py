"""The search for a rate, on losses whose best rate is known."""

import math

import pytest

from nearone.study.design import Design
from nearone.study.tuning import RATES_TRIED, tune_rates


def test_every_method_gets_the_same_trials_and_its_own_best_rate():
    best = {1: 3e-4, 2: 0.017, 3: 8.0, 4: 1e4, 5: 1e-5}
    asked = []

    def loss(trial):
        if trial.batch_size == 5 and trial.lr > 5e-5:  # all of the first round diverges
            return math.inf
        return abs(math.log10(trial.lr / best[trial.batch_size]))

    def losses_of(trials):
        asked.extend(trial.batch_size for trial in trials)
        return list(map(loss, trials))

    found = tune_rates([Design(batch_size=size).trial() for size in best], losses_of)
    assert [asked.count(size) for size in best] == [RATES_TRIED] * 5
    assert [len(tuned.losses) for tuned in found] == [RATES_TRIED] * 5
    assert [tuned.trial.lr for tuned in found] == pytest.approx(
        [10**-3.5, 10**-1.75, 10, 100, 1e-5]
    )
    assert [tuned.at_edge for tuned in found] == [False, False, False, True, False]
