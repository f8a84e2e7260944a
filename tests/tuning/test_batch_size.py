"""`critical_batch_size`, against sweeps of a noisy quadratic that share no code with it."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import nearone
from nearone.trials import Result, Runner, Trial
from nearone.tuning.batch_size import timing
from nearone.tuning.batch_size.fit import fit_knee
from nearone.tuning.batch_size.rate import RateTuner, steps_to_target

DIMENSION = 128
CURVATURE = np.logspace(-1.5, 0, DIMENSION)
START = np.random.default_rng(0).normal(size=DIMENSION)
NOISE, TARGET = 0.5, 0.5
SIZES = 2 ** np.arange(1, 11)


class Quadratic(nn.Module):
    def __init__(self, scale=1.0):
        super().__init__()
        self.weights = nn.Parameter(scale * torch.tensor(START).float())
        self.register_buffer("curvature", torch.tensor(CURVATURE).float())


def quadratic(samples=4096, noise=NOISE, scale=1.0):
    """Every sample adds fresh noise to the gradient, as augmentation would."""

    def loss(model, batch):
        deviation = noise / math.sqrt(len(batch[0])) if model.training else 0.0
        slope = model.curvature * model.weights / 2 + deviation * torch.randn(DIMENSION)
        return slope @ model.weights

    data = TensorDataset(torch.zeros(samples))
    return nearone.Workload(partial(Quadratic, scale), data, loss, eval_batch_size=samples)


def search(workload=None, target_loss=TARGET, **options):
    options.setdefault("runner", Runner(progress=False))
    return nearone.critical_batch_size(workload or quadratic(), target_loss, **options)


def fewest_steps(losses):
    """For each size, from losses by step, size and rate."""
    reached = (np.array(losses) <= TARGET).any(axis=2)
    assert reached.any(axis=0).all()
    return reached.argmax(axis=0) + 1


def adam_sweep():
    """Adam as in its paper, at every size and rate at once."""
    generator, rates = np.random.default_rng(1), 2 ** np.arange(-7, 1, 0.5)[:, None]
    weights = np.tile(START, (len(SIZES), len(rates), 1))
    first, second, losses = 0, 0, []
    for step in range(1, 301):
        noise = generator.normal(size=(len(SIZES), 1, DIMENSION)) / np.sqrt(SIZES)[:, None, None]
        gradient = CURVATURE * weights + NOISE * noise
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        weights -= rates * first / (1 - 0.9**step) / np.sqrt(second / (1 - 0.999**step))
        losses.append(weights**2 @ CURVATURE / 2)
    return fewest_steps(losses)


def sgd_sweep():
    """The exact recursion for E θ²."""
    rates = 2 ** np.arange(-7, 1, 0.25)[:, None]
    squares, losses = np.tile(START**2, (len(SIZES), len(rates), 1)), []
    for _ in range(400):
        squares = (1 - rates * CURVATURE) ** 2 * squares
        squares += (rates * NOISE) ** 2 / SIZES[:, None, None]
        losses.append(squares @ CURVATURE / 2)
    return fewest_steps(losses)


def knee_of(steps):
    """K = K_min + K_min b_crit / b is a line in 1/b."""
    slope, intercept = np.polyfit(1 / SIZES, steps, 1, w=1 / steps)
    return slope / intercept


@pytest.fixture(scope="module")
def runner():
    return Runner(progress=False)


@pytest.fixture(scope="module")
def found(runner):
    return search(runner=runner)


@pytest.mark.parametrize(("optimizer", "sweep"), [("Adam", adam_sweep), ("SGD", sgd_sweep)])
def test_agrees_with_a_full_sweep(optimizer, sweep, runner):
    steps, result = sweep(), search(optimizer=optimizer, runner=runner)
    assert result.status == "found"
    assert 1 / 1.6 < result.value / knee_of(steps) < 1.6
    assert result.low < knee_of(steps) < result.high
    assert result.curve[0].batch_size < result.value / 2 < result.curve[-1].batch_size / 4
    for point in result.curve:
        swept = steps[list(SIZES).index(point.batch_size)]
        assert 1 / 1.5 < point.steps / swept < 1.5


def test_finds_rates_far_below_the_default(found):
    """With weights and noise 2^-14 as large, Adam takes the same path at rates 2^-14 as large."""
    scale = 2**-14
    small = search(quadratic(noise=NOISE * scale, scale=scale), TARGET * scale**2)
    assert small.value == pytest.approx(found.value, rel=0.1)
    assert small.curve[0].lr == pytest.approx(found.curve[0].lr * scale, rel=0.1)


def test_repeats_narrow_the_interval(found, runner):
    repeated = search(repeats=2, runner=runner)
    assert repeated.high / repeated.low < 0.8 * found.high / found.low


def test_counts_every_sample_that_it_trains_on():
    plain, counts = quadratic(), []

    def counting(model, batch):
        counts.append(len(batch[0]) * model.training)
        return plain.loss(model, batch)

    assert search(replace(plain, loss=counting), 3.0).samples_used == sum(counts)


def test_trials_far_from_the_target_evaluate_on_fewer_samples():
    plain, counts = quadratic(), []

    def counting(model, batch):
        counts.append(len(batch[0]) * (not model.training))
        return plain.loss(model, batch) * (math.nan if model.training else 1)

    with pytest.raises(ValueError, match="not finite"):  # so one trial evaluates, once
        search(replace(plain, loss=counting, eval_batch_size=256), max_steps=32)
    assert sum(counts) < 2 * 4096


def test_a_second_search_runs_no_trial_again(tmp_path):
    runners = [Runner(cache=tmp_path, progress=False) for _ in range(2)]
    first, second = (search(target_loss=3.0, runner=runner) for runner in runners)
    assert runners[0].trials_run > runners[1].trials_run == 0
    assert (first.value, first.samples_used) == (second.value, second.samples_used)


@pytest.mark.parametrize(("overhead", "each"), [(4, 1), (1, 0)])
def test_the_fastest_batch_follows_the_clock(overhead, each, monkeypatch):
    """(1 + b_crit / b) (overhead + each b) is least at b² = b_crit overhead / each."""
    plain, clock = quadratic(), [0]

    def ticking(model, batch):
        clock[0] += overhead + each * len(batch[0])
        return plain.loss(model, batch)

    monkeypatch.setattr(timing, "perf_counter", lambda: clock[0])
    result = search(replace(plain, loss=ticking))
    best = math.sqrt(result.value * overhead / each) if each else result.curve[-1].batch_size
    assert abs(math.log2(result.fastest / best)) <= 0.5
    assert ("the largest tried" in str(result)) == (not each)
    for point in result.curve:
        assert point.seconds == point.steps * (overhead + each * point.batch_size)


def test_prints_the_answer_and_the_curve(found):
    text = str(found)
    assert f"training loss of {TARGET}: {found.value:.0f} (estimate)" in text
    assert f"{found.low:.2g} to {found.high:.0f}" in text
    assert f"Fastest on this machine: batch {found.fastest}" in text
    assert f"{found.samples_used:,} (exact)" in text
    rows = [line.split() for line in text.splitlines() if line.startswith(" ")][1:]
    assert [(row[0], row[3]) for row in rows] == [
        (str(point.batch_size), f"{point.steps * point.batch_size:,.0f}") for point in found.curve
    ]


def test_reads_the_curve_only_where_it_was_measured(found):
    lower, upper = found.curve[:2]
    middle = found.at(round(math.sqrt(lower.batch_size * upper.batch_size)))
    assert middle.lr == pytest.approx(math.sqrt(lower.lr * upper.lr))
    assert upper.steps < middle.steps < lower.steps
    with pytest.raises(ValueError, match="measured range"):
        found.at(2 * found.curve[-1].batch_size)


def test_a_target_met_at_the_start_costs_nothing():
    result = search(target_loss=1000)
    assert (result.status, result.value, result.samples_used) == ("already met", None, 0)
    assert f"The loss is {START**2 @ CURVATURE / 2:.4g} before training" in str(result)
    with pytest.raises(ValueError, match="lower target_loss"):
        result.at(8)


def test_an_unreachable_target():
    result = search(target_loss=-1, max_steps=100)
    assert (result.status, result.curve) == ("unreached", ())
    assert result.value is result.low is result.high is result.fastest is None
    assert "No rate got there in 100 steps" in str(result)


@pytest.mark.parametrize(
    ("samples", "most", "words"), [(12, 64, "whole data set"), (4096, 12, "Raise max_batch_size")]
)
def test_a_knee_beyond_the_largest_batch(samples, most, words):
    result = search(quadratic(samples, noise=4 * NOISE), 2.0, max_batch_size=most)
    assert (result.status, result.value, result.curve[-1].batch_size) == ("beyond", None, 12)
    assert words in str(result)


def test_without_noise_the_knee_is_below_every_batch():
    result = search(quadratic(noise=0.0))
    assert (result.status, result.value, result.low) == ("below", None, 0)
    assert result.curve[0].batch_size == 2
    assert "up to" in str(result)


def test_a_target_that_only_one_size_reaches_is_unresolved():
    plain = quadratic(noise=0.0)

    def fussy(model, batch):
        works = len(batch[0]) == 4 or not model.training
        return plain.loss(model, batch) * (1 if works else math.nan)

    result = search(replace(plain, loss=fussy))
    assert (result.status, result.value, result.missed) == ("unresolved", None, (2, 16))
    assert "No rate reached the target at batch 2, 16" in str(result)
    assert "loss is not finite on" in result.reason


def test_a_bad_sample_is_named_and_not_called_an_unreachable_target():
    plain, held_out = quadratic(64), TensorDataset(torch.zeros(8))
    plain.dataset.tensors[0][5] = math.nan
    spoilt = replace(plain, loss=lambda m, batch: plain.loss(m, batch) + batch[0].mean())
    with pytest.raises(ValueError, match="training sample 5,"):
        search(replace(spoilt, validation=held_out), max_steps=64)


def test_warns_of_a_target_a_few_steps_away():
    assert "too few to say much" in str(search(target_loss=0.9 * START**2 @ CURVATURE / 2))


def test_the_target_is_for_the_validation_loss():
    plain = quadratic()
    held_out = TensorDataset(torch.ones(8))
    offset = replace(plain, loss=lambda m, batch: plain.loss(m, batch) + batch[0].mean())
    result = search(replace(offset, validation=held_out), 0.99, max_steps=64)
    assert (result.status, result.judged_on) == ("unreached", "validation")


def test_the_rate_comes_down_from_a_rate_that_diverges():
    tuner = RateTuner(quadratic(noise=0.0), Runner(progress=False))
    settings = {"steps": 64, "batch_size": 2, "eval_every": 1, "target_loss": TARGET}
    best = tuner.tune(Trial(lr=1.5 * 2**8, optimizer="SGD", **settings))
    assert tuner.results[0].diverged
    assert best.trial.lr == 1.5  # the last rate below 2 / curvature


def test_the_crossing_is_interpolated():
    trial = Trial(lr=1, steps=99, batch_size=1, eval_every=10, target_loss=2)
    result = Result(trial, "reached", 20, ((0, 9.0), (10, 5.0), (20, 1.0)))
    assert steps_to_target(result) == 17.5


def test_the_fit_recovers_a_known_curve():
    knee = fit_knee((size, 30 * (1 + 200 / size)) for size in (16, 64, 1024))
    assert (knee.value, knee.fewest_steps) == pytest.approx((200, 30), rel=0.01)
    assert fit_knee((size, 6000 / size) for size in (16, 64, 256)).high == math.inf


def test_the_interval_holds_the_truth_about_nine_times_in_ten():
    generator, sizes = np.random.default_rng(0), np.array([32, 128, 512, 1024])
    curves = 30 * (1 + 200 / sizes) * generator.lognormal(sigma=0.2, size=(300, len(sizes)))
    knees = [fit_knee(zip(sizes, steps, strict=True)) for steps in curves]
    assert 0.85 < np.mean([knee.low < 200 < knee.high for knee in knees]) < 0.96


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_loss": math.nan}, "finite number"),
        ({"target_loss": "low"}, "finite number"),
        ({"repeats": 0}, "repeats"),
        ({"max_steps": 8}, "max_steps"),
        ({"min_batch_size": 0}, "min_batch_size"),
        ({"max_batch_size": 64.5}, "max_batch_size"),
        ({"min_batch_size": 32, "max_batch_size": 64}, "max_batch_size is 64"),
        ({"workload": quadratic(samples=4)}, "data set is 4"),
        ({"workload": quadratic(scale=math.inf)}, "untrained model's loss is not finite"),
        ({"optimizer": "adam"}, "Choose from"),
        ({"keywords": {"weight_decay": -1}}, "weight_decay"),
        ({"betas": (0.9, 1.5)}, "beta"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        search(**options)


def test_a_model_is_not_a_workload():
    with pytest.raises(TypeError, match="Workload"):
        search(Quadratic())
