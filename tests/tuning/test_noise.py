import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from nearone import Workload, gradient_noise
from nearone.workloads import load_workload

QUADRATIC = load_workload("quadratic")


def quadratic_at(position):
    model = QUADRATIC.build()
    model.weights.data.fill_(position)
    return model, (position * model.curvature).square().sum().item()


def test_the_closed_form_of_the_noisy_quadratic():
    model, square = quadratic_at(0.5)
    noise = gradient_noise(QUADRATIC, model)
    assert noise.variance == pytest.approx(20, rel=0.05)
    assert noise.gradient_norm == pytest.approx(square**0.5, rel=1e-5)
    assert noise.scale == pytest.approx(20 / square, rel=0.05)
    assert "(exact)" in str(noise)


def test_estimates_are_unbiased_and_their_errors_are_their_spread():
    model, square = quadratic_at(0.5)
    found = [gradient_noise(QUADRATIC, model, samples=64, seed=seed) for seed in range(40)]
    for name, truth in ("variance", 20), ("gradient_square", square):
        values = [getattr(noise, name) for noise in found]
        errors = [getattr(noise, f"{name}_error") for noise in found]
        assert np.mean(values) == pytest.approx(truth, abs=3 * np.std(values) / 40**0.5)
        assert np.mean(errors) == pytest.approx(np.std(values), rel=0.35)


@pytest.mark.parametrize(("size", "tolerance"), [(100, 1e-4), (1300, 0.1)])
def test_per_sample_gradients_of_an_mlp(size, tolerance):
    digits = load_workload("digits-mlp")
    torch.manual_seed(0)
    model = digits.build()

    def loss(weights, image, label):
        logits = torch.func.functional_call(model, weights, image[None])
        return nn.functional.cross_entropy(logits, label[None])

    weights = {name: p.detach() for name, p in model.named_parameters()}
    each = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, *digits.dataset[:size])
    rows = torch.cat([gradient.flatten(1) for gradient in each.values()], dim=1)
    noise = gradient_noise(replace(digits, dataset=Subset(digits.dataset, range(size))), model)
    assert noise.variance == pytest.approx(rows.var(0, correction=0).sum().item(), rel=tolerance)
    assert noise.gradient_norm == pytest.approx(rows.mean(0).norm().item(), rel=1e-4)


def test_at_the_optimum_it_is_unresolved_and_not_clamped():
    model, _ = quadratic_at(0.0)
    found = [gradient_noise(QUADRATIC, model, samples=64, seed=seed) for seed in range(6)]
    assert min(noise.gradient_square for noise in found) < 0
    for noise in [*found, gradient_noise(QUADRATIC, model)]:
        assert (noise.gradient_norm, noise.scale, noise.scale_error) == (None, None, None)
        assert "unresolved" in str(noise)


def test_it_leaves_the_model_and_counts_dropout_only_when_asked():
    model = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 1, bias=False), nn.BatchNorm1d(1))
    model[1].weight.grad = torch.ones(1, 8)
    workload = Workload(lambda: model, TensorDataset(torch.ones(400, 8)), lambda m, b: m(*b).mean())
    before, stream = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert gradient_noise(workload, model).variance == 0
    noise = gradient_noise(workload, model[:2], train_mode=True)
    assert noise.variance == pytest.approx(8, rel=0.05)  # each entry of the gradient is 0 or 2
    assert not noise.exact_gradient
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), stream)
    assert model.training
    assert model[1].weight.grad.sum() == 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_single_samples_give_exact_figures_through_a_squeeze(dtype):
    def loss(model, batch):
        return model(batch[0]).squeeze().real.cumsum(0)[-1] / len(batch[0])

    rows = torch.randn(20, 3, dtype=dtype, generator=torch.Generator().manual_seed(0))
    model = nn.Linear(3, 1, bias=False, dtype=dtype)
    noise = gradient_noise(Workload(lambda: model, TensorDataset(rows), loss), model)
    assert noise.variance == pytest.approx(rows.var(0, correction=0).sum().item(), rel=1e-5)
    assert str(noise).count("(exact)") == 3


def test_batch_normalisation_in_train_mode_gets_whole_batches_and_is_never_exact():
    model, sizes = nn.Sequential(nn.Linear(20, 2), nn.BatchNorm1d(2)), set()

    def loss(model, batch):
        sizes.add(len(batch[0]))
        return model(*batch).exp().mean()

    workload = replace(QUADRATIC, loss=loss, dataset=Subset(QUADRATIC.dataset, range(320)))
    assert not gradient_noise(workload, model, train_mode=True).exact_gradient
    assert sizes == {32}


def test_bad_input():
    with pytest.raises(ValueError, match="not finite"):
        gradient_noise(QUADRATIC, quadratic_at(float("nan"))[0])
    with pytest.raises(ValueError, match="at least 16"):
        gradient_noise(QUADRATIC, QUADRATIC.build(), samples=4)
    model = QUADRATIC.build()
    with pytest.raises(ValueError, match="which is a copy"):
        gradient_noise(replace(QUADRATIC, loss=lambda _, batch: model(*batch)), model)
    with pytest.raises(TypeError, match="Workload"):
        gradient_noise(model, QUADRATIC)
    with pytest.raises(TypeError, match="Module"):
        gradient_noise(QUADRATIC, QUADRATIC.model)
