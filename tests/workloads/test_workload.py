import random
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

from nearone import Workload
from nearone.workloads.batches import fetcher, moved

GENERATOR = torch.Generator().manual_seed(0)
X, Y = torch.randn(50, 3, generator=GENERATOR), torch.randn(50, 1, generator=GENERATOR)
DATA = TensorDataset(X, Y)


def squared_error(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def regression(**changes):
    return Workload(
        **{"model": lambda: nn.Linear(3, 1), "dataset": DATA, "loss": squared_error} | changes
    )


class Frame(list):
    """Like a pandas table, whose index picks a column."""

    iloc, ndim = None, 2


class Doubled(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return 2 * x, y


@pytest.mark.parametrize(
    ("data", "collate"),
    [
        (DATA, None),
        (Subset(Subset(DATA, range(10, 50)), [-1, 5, 3, 9, 30]), None),
        (Subset(DATA, np.arange(-9, 0)), None),
        (Subset(DATA, torch.arange(-9, 0)), None),
        (Doubled(X, Y), None),
        (Subset(Doubled(X, Y), range(5, 20)), None),
        ([{"x": x, "y": {"inner": y}} for x, y in DATA], None),
        ([(x.numpy(), float(y)) for x, y in DATA], None),
        ([X[: n + 1] for n in range(9)], nn.utils.rnn.pad_sequence),
        (DATA, lambda items: torch.stack([x for x, _ in items]).sum()),
    ],
)
def test_a_batch_is_what_a_data_loader_gives(data, collate):
    indices = [4, 0, 4, 2]
    (expected,) = DataLoader(data, batch_sampler=[indices], collate_fn=collate)
    batch = fetcher(data, collate, torch.device("cpu"))(torch.tensor(indices))
    assert type(batch) is type(expected)
    torch.testing.assert_close(batch, expected, rtol=0, atol=0)


def test_a_split_is_read_only_where_a_batch_needs_it():
    split = Subset(DATA, ["unread", 3])
    assert torch.equal(fetcher(split, None, torch.device("cpu"))(torch.tensor([1]))[0], X[3:4])


def test_a_model_that_holds_a_computed_tensor_is_copied():
    model = nn.Linear(3, 1)
    model.kept = model(X)
    built = regression(model=lambda: model).build()
    assert torch.equal(built.kept, model.kept)
    assert built.weight is not model.weight


def test_a_last_batch_of_one_survives_a_squeeze():
    def loss(model, batch):
        return nn.functional.l1_loss(model(batch[0]).squeeze(), batch[1][:, 0])

    workload = regression(loss=loss, eval_batch_size=49)
    model = workload.build()
    assert workload.evaluate(model) == pytest.approx(loss(model, (X, Y)).item())


def test_a_recurrent_layer_is_measured_as_cudnn_can_and_without_dropout():
    def loss(model, batch):
        assert model.training
        return model(batch[0])[0].mean()

    model = nn.LSTM(3, 2, num_layers=2, dropout=0.5).eval()
    expected = torch.autograd.grad(model(X)[0].mean(), list(model.parameters()))
    torch.testing.assert_close(regression(loss=loss).gradient(model), list(expected))
    assert (model.training, model.dropout) == (False, 0.5)


def test_every_tensor_of_a_batch_goes_to_the_device():
    pair = namedtuple("pair", "x name")
    batch = moved({"a": [X, pair(Y, "text")]}, torch.device("meta"))
    assert batch["a"][0].is_meta
    assert batch["a"][1].x.is_meta
    assert batch["a"][1].name == "text"
    workload = regression(device="meta")
    assert workload.loss_of(workload.build(), workload.fetcher()(torch.arange(3))).is_meta


def test_loss_and_gradient_weigh_a_short_last_batch_rightly():
    workload = regression(eval_batch_size=16, validation=TensorDataset(X[:7], -Y[:7]))
    model = workload.build()
    error = (model(X) - Y).detach()
    assert workload.evaluate(model, training=True) == pytest.approx(error.square().mean().item())
    assert workload.evaluate(model) == pytest.approx(squared_error(model, (X[:7], -Y[:7])).item())
    expected = [2 * error.T @ X / len(X), 2 * error.mean(dim=0)]
    torch.testing.assert_close(workload.gradient(model), expected)
    assert model.weight.grad is None


@pytest.mark.parametrize(("target", "samples"), [(0.0, 1024), (0.499, 4000), (0.6, 4000)])
def test_only_a_loss_clearly_above_a_target_is_taken_on_fewer_samples(target, samples):
    def loss(model, batch):
        sizes.append(len(batch[0]))
        return batch[0].mean()

    sizes, falling = [], TensorDataset(torch.linspace(1, 0, 4000))
    workload = regression(loss=loss, validation=falling)
    found = workload.evaluate_against(workload.build(), None, target)
    assert sum(sizes) == samples
    assert found == pytest.approx(0.5, abs=1e-6 if samples == 4000 else 0.03)


def test_measuring_leaves_modes_statistics_and_random_streams():
    def noisy_loss(model, batch):
        return squared_error(model, batch) + random.random() + np.random.rand() + torch.rand(())

    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(3, 1))
    model[1].eval()
    workload = regression(loss=noisy_loss)
    before = random.getstate(), np.random.get_state()[1:3], torch.get_rng_state()
    assert workload.evaluate(model, 20) == workload.evaluate(model, 20)
    workload.gradient(model)
    assert [layer.training for layer in model] == [True, False, True]
    assert model[0].num_batches_tracked == 0
    assert random.getstate() == before[0]
    np.testing.assert_equal(np.random.get_state()[1:3], before[1])
    assert torch.equal(torch.get_rng_state(), before[2])


@pytest.mark.parametrize(
    ("changes", "way_out"),
    [
        ({"model": nn.Linear(3, 1)}, "lambda: my_model"),
        ({"model": lambda: "net"}, "must return a torch.nn.Module"),
        ({"loss": nn.MSELoss()}, "function of the model and a batch"),
        ({"loss": lambda model, batch: model(batch[0])}, r"shape \(50, 1\)"),
        ({"loss": lambda model, batch: 1.0}, "got float"),
        ({"dataset": DataLoader(DATA)}, r"DataLoader's \.dataset"),
        ({"dataset": Frame()}, "got Frame"),
        ({"dataset": (X, Y)}, r"TensorDataset\(inputs, targets\)"),
        ({"dataset": [X[:1], X[:2]]}, "collate"),
        ({"validation": []}, "validation is empty"),
        ({"device": "abacus"}, "Cannot use the device"),
        ({"eval_batch_size": 0}, "at least 1"),
    ],
)
def test_bad_input_names_the_way_out(changes, way_out):
    def use():
        workload = regression(**changes)
        workload.evaluate(workload.build())

    with pytest.raises((TypeError, ValueError), match=way_out):
        use()
