"""What a study takes from its runs, against Adam written out in NumPy on the noisy quadratic."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from nearone.study import Design, Lab
from nearone.study.procedures import Outcome, observe, sample_strata, score
from nearone.study.theorems import check_theorem, theorem_trial
from nearone.trials import Runner
from nearone.trials.sampling import batch_indices
from nearone.workloads import load_workload

QUADRATIC = load_workload("quadratic")
CURVATURE = np.logspace(-1, 0, 20)
TARGET = np.linspace(-0.2, 0.1, 20)
STEPS, BATCH, RATE = 100, 4, 0.2


def runs_of(trial, seeds, full_gradients=STEPS, workload=QUADRATIC):
    procedure = partial(observe, reference=[torch.tensor(TARGET)], full_gradients=full_gradients)
    trials = [replace(trial, seed=seed) for seed in range(seeds)]
    return Runner(progress=False).run(workload, trials, procedure)


def trial_of(theorem):
    return replace(theorem_trial(Design(steps=STEPS, batch_size=BATCH), theorem), lr=RATE)


def by_hand(seed):
    """Theorem 3.5's schedule: every θ_k, ∇f, g, m and v."""
    noise = QUADRATIC.dataset.tensors[0].double().numpy()
    batches = batch_indices(len(noise), replace(trial_of("3.5"), seed=seed))
    theta, m, v, peak, rows = np.ones(20), 0, 0, 0, []
    for k in range(STEPS):
        g = CURVATURE * theta + noise[next(batches).numpy()].mean(0)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
        rows.append((theta, CURVATURE * theta, g, m, v))
        peak = np.maximum(peak, v / (1 - 0.999 ** (k + 1)))
        theta = theta - RATE / math.sqrt(max(k, 1)) * m / (1 - 0.9 ** (k + 1)) / np.sqrt(peak)
    thetas, *rest = map(np.array, zip(*rows, strict=True))
    return np.vstack([thetas, theta]), *rest


def test_theorem_check_matches_brute_force():
    trial = trial_of("3.5")
    runs = runs_of(trial, seeds=3)
    check = check_theorem("3.5", trial, runs)
    thetas, full, g, m, v = map(np.array, zip(*map(by_hand, range(3)), strict=True))
    x = thetas - TARGET

    last_tenth = thetas[:, [92, 94, 96, 98, 100]]
    losses = (CURVATURE * last_tenth**2 / 2).sum(2).mean(1)
    assert [run.training_loss for run in runs] == pytest.approx(losses, rel=1e-3)
    for measure, vectors in ("momentum", m), ("gradient", full):
        products = (vectors * x[:, :-1]).sum(2)
        running = products[:, 1:].cumsum(1) / np.arange(1, STEPS)
        curve = check.curves[measure]
        assert [mean.value for mean in curve.means] == pytest.approx(running.mean(0), rel=1e-4)
        assert runs[0].mean(measure, 50, 99) == pytest.approx(products[0, 50:].mean(), abs=1e-5)

    found = check.constants
    G, B = np.linalg.norm(full, axis=2).max(), np.linalg.norm(g, axis=2).max()
    variance = BATCH * ((g - full) ** 2).sum(2).mean(0).max()
    expected = G, B, (g**2).max(), v.min(), (x**2).max(), variance, 20
    realised = found.G, found.B, found.M, found.v_min, found.D_tilde, found.variance, found.d
    assert realised == pytest.approx(expected, rel=1e-3)
    assert 1 <= found.D / np.linalg.norm(x, axis=2).max() < 2
    assert np.mean([run.variances for run in runs]) == pytest.approx(20, rel=0.1)

    S, root_K = math.sqrt(variance / BATCH + G * G), math.sqrt(STEPS - 1)
    printed = (
        20 * (x**2).max() * abs(g).max() / (2 * RATE * 0.9 * math.sqrt(0.001) * root_K)
        + RATE * S * S / (math.sqrt(v.min()) * 0.9 * 0.1 * root_K)
        + found.D * (G / 9 + 0.1 * (B + S))
    )
    assert check.curves["momentum"].bounds[-1].total == pytest.approx(printed, rel=1e-3)
    assert check.curves["momentum"].verdict == "holds"


def test_few_full_gradients_estimate_the_mean_without_bias():
    """Each step has the chance 1/length of standing for its stratum, and then the weight length."""
    (run,) = runs_of(trial_of("3.5"), seeds=1, full_gradients=4)
    thetas, full, *_ = by_hand(0)
    exact, lengths = (full * (thetas[:-1] - TARGET)).sum(1), np.diff(run.ends, prepend=-1)
    drawn = exact[sample_strata(run.ends, seed=0)]
    assert run.sums["gradient"] == pytest.approx(lengths * drawn, rel=1e-3)

    counts = np.bincount([k for seed in range(4000) for k in sample_strata(run.ends, seed)])
    expected = 4000 / np.repeat(lengths, lengths)
    assert (abs(counts - expected) < 5 * np.sqrt(expected)).all()


def test_observing_leaves_the_run_as_it_is():
    trial = trial_of("3.5")
    (plain,) = Runner(progress=False).run(QUADRATIC, [trial], score)
    assert runs_of(trial, seeds=1)[0].training_loss == plain.training_loss


def power_law_runs(exponents, scale=1.0, v_min=1.0):
    """Runs whose mean over steps 1 to K is scale · K^-p."""
    ends = list(range(STEPS))
    constants = {"D": 1, "D_tilde": 1, "G": 1, "B": 1, "M": 1, "v_min": v_min, "d": 1}
    for exponent in exponents:
        sums = np.diff(scale * np.arange(STEPS) ** (1 - exponent), prepend=-5).tolist()
        yield Outcome(
            1, None, 0, ends, {"momentum": sums, "gradient": sums}, [1] * STEPS, constants
        )


@pytest.mark.parametrize(
    ("theorem", "stated", "centre", "pace"),
    [
        ("3.1", None, 0.5, None),
        ("3.3", 1, 0.5, "slower"),
        ("3.4", 0.5, 0.8, "faster"),
        ("3.5", 0.5, 0.5, "consistent"),
        ("3.6", 0.5, 0.2, "slower"),
    ],
)
def test_fitted_exponent_beside_table_2(theorem, stated, centre, pace):
    runs = list(power_law_runs([centre - 0.01, centre, centre + 0.01]))
    check = check_theorem(theorem, trial_of(theorem), runs)
    assert check.curves["momentum"].exponent.value == pytest.approx(centre)
    assert (check.table_exponent, check.pace) == (stated, pace)


@pytest.mark.parametrize("theorem", ["3.2", "3.3"])
@pytest.mark.parametrize(
    ("scale", "v_min", "verdict"), [(1e6, 1, "violated"), (1e6, 0, "infinite"), (-1, 1, "holds")]
)
def test_verdict_on_a_bound(theorem, scale, v_min, verdict):
    runs = list(power_law_runs([0.5, 0.5], scale, v_min))
    curve = check_theorem(theorem, trial_of(theorem), runs).curves["momentum"]
    assert curve.verdict == verdict
    assert (curve.exponent is None) == (curve.looseness is None) == (scale < 0)


@pytest.mark.parametrize("error", [ValueError, AssertionError, OverflowError])
def test_a_loss_that_raises_once_the_weights_blow_up_is_a_diverged_run(error):
    def touchy(model, batch):
        if model.weights.abs().max() > 100:
            raise error("out of range")
        return model(*batch)

    trial = replace(trial_of("3.5"), lr=1e3, steps=1)
    runs = runs_of(trial, seeds=2, workload=replace(QUADRATIC, loss=touchy))
    assert runs[0].training_loss == runs[0].mean("momentum", 1, 1) == math.inf
    assert check_theorem("3.5", trial, runs).curves == {}


def test_a_workload_that_always_diverges_says_so():
    broken = replace(QUADRATIC, loss=lambda model, batch: model(*batch) * math.nan)
    with pytest.raises(ValueError, match="diverges on quadratic at every rate"):
        _ = Lab(broken, Design(), Runner(progress=False)).reference
