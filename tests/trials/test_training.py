import math
import random
from collections import Counter
from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import nearone
from nearone.trials import OPTIMIZERS, Runner, Trial
from nearone.trials.sampling import batch_indices

X = torch.randn(48, 3, generator=torch.Generator().manual_seed(0))
Y = X @ torch.tensor([[1.0], [-2.0], [0.5]])
OUTSIDE = nn.Linear(3, 1)
TRIAL = Trial(lr=0.1, steps=40, batch_size=8)


def squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


WORKLOAD = nearone.Workload(lambda: nn.Linear(3, 1), TensorDataset(X, Y), squared_error)


def run(trial=TRIAL, workload=WORKLOAD, *procedure):
    return Runner(progress=False).run(workload, [trial], *procedure)[0]


def test_it_is_the_loop_that_one_would_write_with_torch():
    settings = {"lr": 0.05, "betas": (0.8, 0.9)}
    trial = replace(TRIAL, optimizer="AdamW", keywords={"weight_decay": 0.3}, **settings)
    trial = replace(trial, schedule="linear", warmup=4, seed=7, eval_every=15)
    torch.manual_seed(7)
    model = nn.Linear(3, 1)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.3, **settings)
    factors = [0.25, 0.5, 0.75, 1.0, *np.linspace(1, 0, 37)]
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)
    losses = [squared_error(model, (X, Y)).item()]
    for indices in islice(batch_indices(len(X), trial), 40):
        optimizer.zero_grad()
        squared_error(model, (X[indices], Y[indices])).backward()
        optimizer.step()
        scheduler.step()
        losses.append(squared_error(model, (X, Y)).item())

    result = run(trial)
    assert dict(result.curve) == pytest.approx({k: losses[k] for k in (0, 15, 30, 40)}, rel=1e-4)
    assert (result.status, result.samples_used) == ("finished", 320)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimizer_by_name(name):
    trial = replace(TRIAL, optimizer=name)
    assert type(trial.build_optimizer([nn.Parameter(X.clone())])) is getattr(nearone, name)


def test_epochs_see_each_sample_equally_and_independent_batches_do_not():
    def stream(size, **changes):
        batches = batch_indices(50, replace(TRIAL, batch_size=size, **changes))
        return torch.cat(list(islice(batches, 6000 // size))).tolist()

    assert set(Counter(stream(8)).values()) == {120}
    assert stream(8) == stream(120) != stream(8, seed=1)
    counts = list(Counter(stream(8, sampling="independent")).values())
    assert np.std(counts) == pytest.approx(math.sqrt(120 * 49 / 50), rel=0.3)  # binomial


def test_trials_share_one_shuffle_and_go_on_from_it_alike():
    generator = np.random.default_rng([0, 16])
    expected = np.concatenate([generator.permutation(16) for _ in range(3)]).tolist()
    first, second = (list(islice(batch_indices(16, TRIAL), 6)) for _ in range(2))
    assert torch.cat(first).tolist() == torch.cat(second).tolist() == expected
    assert first[0].data_ptr() == second[0].data_ptr()


def test_the_seed_decides_all_and_the_callers_streams_go_on():
    def noisy(model, batch):
        return squared_error(model, batch) * (1 + random.random() + np.random.rand())

    def draws(between):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        return between(), (random.random(), np.random.rand(), torch.rand(()).item())

    workload = replace(
        WORKLOAD, loss=noisy, model=lambda: nn.Sequential(nn.Dropout(0.1), nn.Linear(3, 1))
    )
    loss, after = draws(lambda: run(TRIAL, workload).loss)
    assert after == draws(lambda: None)[1]
    assert run(replace(TRIAL, eval_every=3), workload).loss == loss
    assert run(replace(TRIAL, seed=1), workload).loss != loss


def test_a_shared_model_is_not_trained():
    pretrained = nn.Linear(3, 1)
    before = pretrained.weight.clone()
    assert run(TRIAL, replace(WORKLOAD, model=lambda: pretrained)).loss < 0.5
    assert torch.equal(pretrained.weight, before)


def test_it_stops_at_the_target():
    whole = run(replace(TRIAL, eval_every=2))
    result = run(replace(TRIAL, eval_every=2, target_loss=1.0))
    assert result.status == "reached"
    assert 0 < result.steps == next(step for step, loss in whole.curve if loss <= 1.0) < 40
    assert result.curve[-2][1] > 1.0 >= result.loss


def likelihood(model, batch):
    """Raises where a plain loss would be NaN."""
    mean = model(batch[0])
    return -torch.distributions.Normal(mean * 0, 1 + mean.exp() * 0).log_prob(mean - batch[1]).sum()


def asserting(model, batch):
    loss = squared_error(model, batch)
    assert loss.isfinite()
    return loss


@pytest.mark.parametrize("eval_every", [None, 1])
@pytest.mark.parametrize("loss", [squared_error, likelihood, asserting])
def test_divergence_is_a_result(loss, eval_every):
    trial = replace(TRIAL, optimizer="SGD", lr=1e4, eval_every=eval_every)
    result = run(trial, replace(WORKLOAD, loss=loss))
    assert result.diverged
    assert result.loss == math.inf
    assert result.steps < 20


def test_a_bug_on_a_later_batch_is_no_divergence():
    last = next(islice(batch_indices(len(X), TRIAL), 3, None))

    def buggy(model, batch):
        if torch.equal(batch[0], X[last]):
            raise RuntimeError("a bug of mine")
        return squared_error(model, batch)

    with pytest.raises(RuntimeError, match="a bug of mine"):
        run(TRIAL, replace(WORKLOAD, loss=buggy))


def test_a_procedure_sees_each_step_and_can_stop():
    def procedure(training):
        model, products = training.model, []

        def before(step, loss):
            products.append(sum((p.grad * p).sum().item() for p in model.parameters()))

        with nearone.Monitor(training.optimizer, level="full") as monitor:
            result = training.run(before, lambda step, loss: step == 9 and training.stop())
        zero = [torch.zeros_like(p) for p in model.parameters()]
        return result, np.mean(products), monitor.measure("gradient", zero)

    result, by_hand, measured = run(TRIAL, WORKLOAD, procedure)
    assert (result.status, result.steps) == ("stopped", 10)
    assert measured == pytest.approx(by_hand, rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"steps": 1e3}, "whole number"),
        ({"batch_size": 0}, "at least 1"),
        ({"lr": math.nan}, "finite"),
        ({"optimizer": "adam"}, "Choose from Adam"),
        ({"schedule": "cosine"}, "constant, linear"),
        ({"warmup": 40}, "fewer steps"),
        ({"target_loss": 0.1}, "eval_every"),
        ({"keywords": {"lr": 1}}, "directly"),
        ({"optimizer": "SGD", "betas": (0.9, 0.99)}, "SGD has no betas"),
    ],
)
def test_bad_trials(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(TRIAL, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"loss": lambda model, batch: batch[0].sum()}, "does not depend on the model"),
        ({"loss": lambda _, batch: squared_error(OUTSIDE, batch)}, "which is a copy"),
        ({"model": nn.ReLU}, "nothing to train"),
    ],
)
def test_nothing_to_learn(changes, message):
    with pytest.raises(ValueError, match=message):
        run(TRIAL, replace(WORKLOAD, **changes))
