"""The basic level on optimizers that are not nearone's."""

import copy
import gc
import weakref

import numpy as np
import pytest
import pytorch_optimizer
import torch
from support.pairs import assert_same, parameters, parameters_of, set_gradients, train
from support.trajectory import flat
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import nearone


class Forgetful(torch.optim.SGD):
    """It drops its gradients, and reaches its parent's hooks as well as its own."""

    def step(self, closure=None):
        super().step(closure)
        self.zero_grad()


class WithoutRate(torch.optim.Optimizer):
    def __init__(self, params):
        super().__init__(params, {})

    @torch.no_grad()
    def step(self):
        for p in parameters_of(self):
            p -= 0.1 * p.grad.sign()


OPTIMIZERS = {
    "fused AdamW": lambda params: torch.optim.AdamW(params, lr=0.1, fused=True),
    "maximizing Adadelta": lambda params: torch.optim.Adadelta(params, maximize=True),
    # This one adds its momentum to `.grad`.
    "foreach Nesterov": lambda ps: torch.optim.SGD(ps, 0.1, 0.9, nesterov=True, foreach=True),
    "Lion": lambda params: pytorch_optimizer.Lion(params, lr=0.1),
    "forgetful": lambda params: Forgetful(params, lr=0.1),
    "without a rate": WithoutRate,
}


@pytest.mark.parametrize("build", OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_columns_equal_brute_force_and_the_training_is_not_altered(tmp_path, backend, build):
    params, twins = (parameters([(9000,), (3, 2)], torch.float64) for _ in range(2))
    optimizer, weights, gradients = build(params), [flat(params)], []
    with nearone.Monitor(optimizer, tmp_path, window=4):
        for seed in range(10):
            set_gradients(params, seed)
            sign = -1 if optimizer.defaults.get("maximize") else 1
            gradients.append(sign * flat(p.grad for p in params))
            optimizer.step()
            weights.append(flat(params))
    train(build(twins), range(10))
    assert_same(params, twins)
    g, theta = torch.stack(gradients), torch.stack(weights)
    expected = {
        "gradient_norm": g.norm(dim=1),
        "update_norm": theta.diff(dim=0).norm(dim=1),
        "max_gradient_square": g.square().amax(dim=1),
        "gradient_from_start": (g * (theta[:-1] - theta[torch.arange(10) // 4 * 4])).sum(dim=1),
        "lr/0": torch.full((10,), optimizer.defaults.get("lr", np.nan), dtype=torch.float64),
    }
    run = nearone.load_run(tmp_path)
    assert run.steps.keys() == {"step", "time", *expected}
    for name, values in expected.items():
        np.testing.assert_allclose(run.steps[name], values, rtol=1e-9, err_msg=name)
    assert [window["momentum_measure"] for window in run.windows] == [None] * 3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_closure_and_a_group_that_is_added_later(dtype):
    first, second = (torch.ones(4, dtype=dtype, requires_grad=True) for _ in range(2))
    optimizer = torch.optim.SGD([first], lr=0.25)

    def closure():
        optimizer.zero_grad()
        (first + second).sum().backward()

    with nearone.Monitor(optimizer) as monitor:
        optimizer.step(closure)
        second.grad = None
        optimizer.add_param_group({"params": [second]})
        optimizer.step(closure)
        assert monitor.snapshot().steps["update_norm"] == pytest.approx([0.5, 0.5 * 2**0.5])


def test_sparse_adam():
    table = torch.nn.Embedding(10, 4, sparse=True)
    with nearone.Monitor(
        optimizer := torch.optim.SparseAdam(table.parameters(), lr=0.5)
    ) as monitor:
        table(torch.tensor([1, 1, 4])).sum().backward()
        optimizer.step()
    figures = monitor.figures()
    assert (figures["gradient_norm"], figures["update_norm"]) == pytest.approx((20**0.5, 2**0.5))


@pytest.mark.parametrize("how", ["checkpoint", "rollback"])
def test_going_back_continues_as_if_unbroken(tmp_path, how):
    def start(name):
        model = torch.nn.ParameterList(parameters())
        optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
        monitor = nearone.Monitor(optimizer, tmp_path / name, window=10)
        get_optimizer_state_dict(model, optimizer)  # whose own step is none of the run's
        return model, optimizer, monitor

    parts, straight = start("detour"), start("straight")
    train(parts[1], range(4))
    saved = copy.deepcopy([part.state_dict() for part in parts[: 3 if how == "checkpoint" else 2]])
    train(parts[1], range(100, 103))
    for part, state in zip(parts, saved, strict=False):
        part.load_state_dict(state)
    train(parts[1], range(4, 12))
    train(straight[1], range(12))
    for name in ("step", "gradient_from_start", "update_norm"):
        columns = (each[2].snapshot().steps[name] for each in (parts, straight))
        np.testing.assert_allclose(*columns, rtol=1e-6)
    parts[2].close()
    straight[2].close()


def test_closing_leaves_the_optimizer_as_it_was_and_dropping_it_finishes_the_record(tmp_path):
    optimizer = torch.optim.Adam(parameters())
    names = set(vars(optimizer))
    with nearone.Monitor(optimizer) as monitor:
        train(optimizer, range(2))
        with pytest.raises(ValueError, match="has a monitor already"):
            nearone.Monitor(optimizer)
    train(optimizer, range(2))
    assert (monitor.steps, set(vars(optimizer))) == (2, names)
    nearone.Monitor(optimizer, tmp_path)
    train(optimizer, range(3))
    alive = weakref.ref(optimizer)
    del optimizer, monitor
    gc.collect()
    assert alive() is None
    assert nearone.load_run(tmp_path).windows[0]["step"] == 3


@pytest.mark.parametrize("nesterov", [False, True])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_gradient_is_the_one_that_the_closure_makes(nesterov, by_keyword):
    weights = torch.zeros(1, requires_grad=True)
    weights.grad = torch.tensor([100.0])
    optimizer = torch.optim.SGD([weights], momentum=0.9, nesterov=nesterov, foreach=True)
    with nearone.Monitor(optimizer) as monitor:
        for size in (1.0, 2.0, 3.0):

            def closure(size=size):
                optimizer.zero_grad()
                (size * weights).sum().backward()

            optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
    assert monitor.snapshot().steps["gradient_norm"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("cls", [torch.optim.SGD, nearone.SGD])
def test_lazy_layer_a_first_step_in_inference_mode_and_a_model_that_holds_it_all(tmp_path, cls):
    model = torch.nn.LazyLinear(2)
    model.optimizer = cls(model.parameters())
    model.monitor = nearone.Monitor(model.optimizer, tmp_path, model=model, window=2)
    model(torch.ones(3)).sum().backward()
    with torch.inference_mode():
        model.optimizer.step()
    train(model.optimizer, range(2))
    assert copy.deepcopy(model).monitor is model.monitor
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
    assert nearone.load_run(tmp_path).windows[-1]["layers"]["name"] == ["weight", "bias"]
