"""Small MLPs under the default monitor, each with something wrong, or nothing."""

import math
import warnings

import pytest
import torch
from torch import nn

import nearone

RATE = 0.004


@pytest.fixture
def train(tmp_path, set_threads):
    set_threads(1)

    def run(
        steps=800,
        *,
        lr=RATE,
        schedule=None,
        at=None,
        samples=20_000,
        groups=None,
        seed=0,
        shuffle=0,
        name="loss",
        **options,
    ):
        """`at` maps a step to what happens to the third layer's input there."""
        torch.manual_seed(seed)
        x = torch.randn(20_500, 12)
        y = torch.tanh(x @ torch.randn(12, 16) / 2) @ torch.randn(16, 4) / 3
        y += 0.4 * torch.randn_like(y)
        body = nn.Sequential(nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        model = nn.Sequential(*body, nn.Linear(64, 4))
        optimizer = nearone.AdamW(groups(model) if groups else model.parameters(), lr, **options)
        with warnings.catch_warnings(), nearone.Monitor(optimizer, tmp_path, model=model) as log:
            warnings.simplefilter("ignore", RuntimeWarning)
            for step, rows in enumerate(torch.randint(samples, (steps, 32)), 1):
                if schedule:
                    optimizer.param_groups[0]["lr"] = lr * schedule(step)
                hidden = body(x[rows]) * (at or {}).get(step, 1)
                loss = (model[4](hidden) - y[rows.roll(shuffle)]).square().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                log.log(**{name: loss})
                if step % 25 == 0:
                    log.log(val_loss=(model(x[-500:]) - y[-500:]).square().mean())
        return nearone.diagnose(tmp_path)

    return run


def kinds(diagnosis):
    return [finding.kind for finding in diagnosis.findings]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda step: 1,
        lambda step: min(step / 40, (800 - step) / 760),
        lambda step: step / 800,
        lambda step: (1 + math.cos(math.pi * (step % 250) / 250)) / 2,
        lambda step: 0.1 ** (step // 300),
    ],
    ids=["constant", "warm-up and decay", "warm-up only", "restarts", "steps"],
)
def test_schedules_are_healthy(train, schedule):
    diagnosis = train(lr=0.01, schedule=schedule)
    assert (diagnosis.verdict, diagnosis.findings) == ("healthy", ())
    assert diagnosis.action.kind in ("keep going", "decay")


def test_an_explosion_at_the_start_is_a_divergence(train):
    diagnosis = train(lr=1)
    assert diagnosis.headline == "Broken: diverged at step 2"
    assert (diagnosis.action.kind, diagnosis.action.step) == ("lower rate", 0)


def test_a_jump_of_the_rate_in_the_unfinished_window(train):
    diagnosis = train(1400, schedule=lambda step: 300 if step >= 1300 else 1)
    assert diagnosis.headline == "Broken: diverged at step 1,300"
    assert (diagnosis.action.kind, diagnosis.action.step) == ("go back", 1299)
    assert diagnosis.action.factor == pytest.approx(1 / 300)


def test_a_dead_network_is_not_learning(train):
    diagnosis = train(lr=10)
    (finding,) = (finding for finding in diagnosis.findings if finding.kind == "not learning")
    assert "no gradient" in finding.text
    assert "0.weight" in finding.tensors
    assert diagnosis.action.kind == "lower rate"


@pytest.mark.parametrize("max_grad_norm", [None, 2.0])
def test_a_bad_batch_is_a_spike(train, max_grad_norm):
    diagnosis = train(at={300: 10}, lr=0.01, max_grad_norm=max_grad_norm)
    assert diagnosis.headline == "Warning: spike at step 300"
    assert kinds(diagnosis) == ["spike"]
    assert "The run recovered" in diagnosis.findings[0].text


@pytest.mark.parametrize("seed", range(6))
def test_a_rate_25_times_too_high(train, seed):
    diagnosis = train(1500, lr=25 * RATE, seed=seed)
    assert kinds(diagnosis) == ["rate too high"]
    assert diagnosis.action.factor <= 0.2


def test_a_high_peak_is_named_although_the_decay_has_ended(train):
    diagnosis = train(lr=0.3, schedule=lambda step: min(step / 40, (800 - step) / 760))
    assert "rate too high" in kinds(diagnosis)
    assert (diagnosis.action.kind, diagnosis.action.step) == ("lower rate", 0)


def test_shuffled_targets(train):
    assert kinds(train(lr=0.01, shuffle=1)) == ["not learning"]


@pytest.mark.parametrize("steps", [200, 1500])
def test_a_rate_100_times_too_low(train, steps):
    diagnosis = train(steps, lr=RATE / 100)
    assert kinds(diagnosis) == ["rate too low"]
    assert diagnosis.next_step.startswith("Keep going")
    assert (diagnosis.action.kind, diagnosis.action.factor) == ("raise rate", 10)


def test_without_a_training_loss_raising_the_rate_is_conditional(train):
    diagnosis = train(lr=RATE / 100, name="something_else")
    assert kinds(diagnosis) == ["rate too low"]
    assert diagnosis.next_step.startswith("If the loss is falling")


def test_one_layer_at_100_times_the_rate(train):
    def groups(model):
        others = [*model[0].parameters(), *model[4].parameters()]
        return [{"params": others}, {"params": model[2].parameters(), "lr": 100 * RATE}]

    diagnosis = train(groups=groups)
    assert kinds(diagnosis) == ["runaway layer"]
    assert diagnosis.findings[0].tensors == diagnosis.action.tensors == ("2.weight",)


def test_overfitting_gives_the_best_step(train, tmp_path):
    diagnosis = train(samples=128)
    steps = nearone.load_run(tmp_path).steps
    best = 25 * (1 + steps["val_loss"][24::25].argmin())
    assert kinds(diagnosis) == ["overfitting"]
    assert diagnosis.findings[0].step == diagnosis.action.step == best


def test_a_nan_is_not_blamed_on_the_first_tensor(train):
    diagnosis = train(200, at={150: math.nan})
    assert diagnosis.headline == "Broken: non-finite at step 150"
    assert diagnosis.findings[0].tensors == ()
    assert "forward pass or the loss" in diagnosis.findings[0].text
    assert "0.weight" not in str(diagnosis)


def test_a_nan_whose_step_was_skipped_does_not_break_the_run(train):
    diagnosis = train(200, lr=0.01, at={150: math.nan}, max_grad_norm=10)
    assert diagnosis.headline == "Warning: non-finite at step 150"


def test_a_rate_of_zero(train):
    diagnosis = train(60, lr=0)
    assert kinds(diagnosis) == ["not learning"]
    assert "rate has been 0" in diagnosis.findings[0].text


def test_a_parameter_that_the_loss_never_uses(train):
    def groups(model):
        model.unused = nn.Parameter(torch.ones(3))
        return model.parameters()

    diagnosis = train(100, groups=groups)
    assert kinds(diagnosis) == ["dead layer"]
    assert diagnosis.findings[0].tensors == ("unused",)
