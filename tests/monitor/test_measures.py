import numpy as np
import pytest
import torch
from support.pairs import parameters, tensors, train
from support.trajectory import Trajectory, flat
from torch.nn import Parameter

import nearone

MEASURES = ("momentum", "gradient")


def monitored(params=None, path=None, window=8, **settings):
    params = parameters(dtype=torch.float64) if params is None else params
    optimizer = nearone.AdamW(params, **{"lr": 0.05, **settings})
    return nearone.Monitor(optimizer, path, level="full", window=window), Trajectory(optimizer)


def assert_exact(monitor, path, reference=None, rel=1e-9):
    for measure in MEASURES:
        expected = path.measure(measure, reference)
        assert monitor.measure(measure, reference) == pytest.approx(expected, rel=rel)


def test_float32_after_20000_steps_far_from_the_origin():
    p = Parameter(tensors([(200,)])[0] + 100)
    monitor, path = monitored([p], window=500, lr=0.01, weight_decay=0)
    for noise in torch.randn(20_000, 200, generator=torch.Generator().manual_seed(0)):
        p.grad = p.detach() - 100 + noise
        path.step()
    assert_exact(monitor, path, rel=1e-4)
    assert_exact(monitor, path, [torch.full((200,), 100.0)], rel=1e-4)


def test_ball_gives_the_value_at_its_worst_point():
    monitor, path = monitored()
    path.run(20)
    centre = tensors(dtype=torch.float64, seed=3)
    for measure in MEASURES:
        total = getattr(path, measure).sum(dim=0)
        worst = flat(centre) - 2.5 * total / total.norm()
        expected = path.measure(measure, [worst])
        assert monitor.measure(measure, centre, radius=2.5) == pytest.approx(expected, rel=1e-9)


def test_momentum_is_paired_with_the_weights_before_its_step():
    """Erratum E14: the weights after the step would subtract twice the step term."""
    monitor, path = monitored(weight_decay=0)
    path.run(50)
    mispaired = (path.momentum * (path.after - path.after[-1])).sum(dim=1).mean().item()
    step = monitor.split()["step"]
    assert step > 0.01
    assert monitor.measure("momentum") - mispaired == pytest.approx(2 * step, rel=1e-9)


def test_missing_gradients_schedulers_clipping_and_odd_tensors(backend):
    params = [*parameters(dtype=torch.float64), *parameters([(4,)], torch.complex128)]
    params += [
        Parameter(tensors([(4, 6)], torch.float64)[0][:, ::2]),
        *parameters([(0,), ()], torch.float64),
    ]
    monitor, path = monitored(params, max_grad_norm=9.0)

    def alter(step):
        path.optimizer.param_groups[0].update(lr=0.01 * (step % 5), betas=(0.5 + step / 100, 0.99))
        for index, p in enumerate(params):
            if step == 17 or step % (index + 2) == 0 or (index == 1 and step < 11):
                p.grad = None

    path.run(30, alter)
    assert_exact(monitor, path)
    assert_exact(monitor, path, [torch.ones_like(p) for p in params])


def test_weights_moved_from_outside_keep_the_measures_exact():
    monitor, path = monitored(params := parameters(dtype=torch.float64), weight_decay=0)
    path.run(20, lambda _: params[0].data.clamp_(-0.5, 0.5))
    assert_exact(monitor, path)
    for bound in monitor.bounds():
        assert (bound.value is None) == (bound.name != "cauchy-schwarz")
        assert bound.name != "sharp" or "other than the optimizer" in bound.status


@pytest.mark.parametrize("join", ["new group", "front of the list"])
def test_parameter_that_joins_mid_run(join, tmp_path):
    params = parameters(dtype=torch.float64)
    monitor, early = monitored(params[1:], tmp_path)
    early.run(11)
    if join == "new group":
        early.optimizer.add_param_group({"params": params[0], "lr": 0.2})
    else:
        early.optimizer.param_groups[0]["params"].insert(0, params[0])
    late = Trajectory(early.optimizer).run(11)
    monitor.close()
    expected = early.summands("gradient", params[1:]).sum() + late.summands("gradient").sum()
    assert monitor.measure("gradient") == pytest.approx(expected.item() / 22, rel=1e-9)
    if join == "new group":
        rates = nearone.load_run(tmp_path).steps["lr/1"]
        np.testing.assert_array_equal(rates, [np.nan] * 11 + [0.2] * 11)


def test_model_that_changes_dtype_and_layout_mid_run():
    monitor, path = monitored(params := parameters())
    path.run(10)
    params[0].data = params[0].data.double().T.contiguous().T
    path.run(10)
    assert_exact(monitor, path, rel=1e-5)


def test_removed_parameter_is_refused():
    monitor, path = monitored()
    path.run(3)
    del path.optimizer.param_groups[0]["params"][0]
    with pytest.raises(ValueError, match="removed or resized"):
        path.optimizer.step()
    monitor.close()
    path.optimizer.step()


def test_reference_by_name_with_frozen_layers():
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2)).double()
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model[0].requires_grad_(False)
    optimizer = nearone.Adam(list(model.parameters())[::-1], lr=0.1)
    compiled = torch.compile(model, backend="eager")  # whose names have a prefix
    monitor, path = nearone.Monitor(optimizer, level="full", model=compiled), Trajectory(optimizer)
    for _ in range(5):
        optimizer.zero_grad()
        model(torch.ones(3).double()).square().sum().backward()
        path.step()
    expected = path.measure("gradient", list(start.values())[::-1])
    assert monitor.measure("gradient", start) == pytest.approx(expected, rel=1e-9)
    assert monitor.constants()["d"] == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("loss",), "choose 'momentum' or 'gradient'"),
        (("gradient", None, -1), "radius"),
        (("gradient", [torch.ones(3)]), "has 1 tensors and the optimizer 3"),
        (("gradient", [torch.ones(3)] * 3), r"must be a tensor of shape \(7, 5\)"),
        (("gradient", {"weight": torch.ones(3)}), "Give the monitor the `model`"),
    ],
)
def test_bad_questions(arguments, message):
    monitor, path = monitored()
    path.run(1)
    with pytest.raises(ValueError, match=message):
        monitor.measure(*arguments)


def test_questions_that_it_cannot_answer_yet():
    with pytest.raises(ValueError, match="no step yet"):
        monitored()[0].bounds()
    optimizer = nearone.Adam(parameters())
    monitor = nearone.Monitor(optimizer)
    train(optimizer, range(1))
    with pytest.raises(ValueError, match="level='full'"):
        monitor.measure("gradient")
