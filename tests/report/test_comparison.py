"""Which run a comparison calls better, and the settings that it shows."""

import math

import numpy as np
import pytest

from nearone.report import summary
from nearone.report.run.settings import differing_settings


@pytest.fixture
def make(make_run):
    """A run whose loss is higher by `offset`, with noise of its own."""

    def make(name, offset=0.0, validation=None, **keywords):
        def edit(logs, windows):
            steps = logs["loss"][0]
            noise = np.random.default_rng(list(name.encode())).normal(0, 0.04, len(steps))
            logs["loss"] = steps, 0.3 + 4 / steps**0.4 + noise + offset
            if validation is not None:
                sparse = steps[99::100]
                logs["val_loss"] = sparse, validation + 4 / sparse**0.4 + noise[99::100] / 10

        return make_run(name, level="basic", edit=edit, **keywords)

    return make


def opening(*runs):
    return " ".join(summary(runs).split("\n\n")[0].split()).partition(" runs ")[2]


def test_a_clear_gap_names_the_better_run_and_one_within_the_noise_does_not(make):
    a, b, worse = make("a"), make("b", 0.003), make("worse", 0.1)
    assert opening(worse, a).startswith("a is better. Near step 1,000, the training loss is about")
    assert opening(a, b).startswith("Cannot tell which run is better.")
    assert opening(a, a).startswith("Cannot tell")
    assert " are level, and lead." in opening(a, worse, b)
    assert opening(a, worse, make("best", -0.1)).startswith("best is best.")


@pytest.mark.parametrize("smoothing", [1, 5])
def test_runs_that_differ_only_in_noise_seldom_get_a_winner(make, smoothing):
    def wander(seed):
        noise = np.random.default_rng(seed).normal(0, 0.1, 1000)
        return np.convolve(noise, np.ones(smoothing) / smoothing, "same")

    runs = [make(f"run {seed}", wander(seed)) for seed in range(60)]
    winners = sum("Cannot tell" not in opening(*runs[n : n + 2]) for n in range(0, 60, 2))
    assert winners <= 2


def test_a_shared_validation_loss_decides(make):
    fitted, general = make("fitted", -0.1, validation=0.5), make("general", validation=0.4)
    assert opening(fitted, general).startswith("general is better. Near step 1,000, the val_loss")
    assert opening(fitted, make("plain")).startswith("fitted is better. Near step 1,000, the train")


def test_runs_are_compared_at_equal_steps(make):
    text = opening(make("long", steps=5000), make("short", -0.06, steps=500))
    assert text.startswith("short is better. Near step 500,")
    assert "long went on to step 5,000" in text


def test_a_broken_run_never_wins(make):
    broken = make("broken", np.where(np.arange(1000) < 900, -0.2, math.nan))
    assert opening(broken, make("whole")).startswith("whole is better. It alone is not broken.")
    assert opening(broken, broken).startswith("No run is better.")
    assert opening(broken, make("empty", steps=0)).startswith("Cannot tell")


def test_without_a_shared_loss_there_is_no_winner(make, make_run):
    silent = make_run("silent", edit=lambda logs, _: logs.clear())
    assert "They share no loss" in opening(make("a"), silent)


def test_only_the_settings_that_differ_are_shown(make):
    def halve(columns):
        columns["lr/0"] = columns["lr/1"]

    group = {"lr": 0, "betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0}
    changed = group | {"eps": 1e-6, "max_grad_norm": 1.0, "fused": None}
    runs = {
        "a": make("a", groups=[group, group | {"weight_decay": 0.1}]),
        "b": make("b", groups=[changed, changed], edit_columns=halve),
    }
    assert differing_settings(runs).rows == [
        ["eps", "1e-08", "1e-06"],
        ["weight_decay", "by group: 0, 0.1", "0"],
        ["peak rate", "by group: 0.001, 0.0005", "0.0005"],
        ["max_grad_norm", "-", "1"],
    ]
    assert "Settings that differ: eps, weight_decay, peak rate, max_grad" in opening(*runs.values())
