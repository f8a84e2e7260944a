import math

import pytest
import torch
from support.pairs import assert_same, parameters, snapshot, train
from support.trajectory import Trajectory
from torch.nn import Parameter

import nearone
from nearone.engine import rounding, tasks
from nearone.kernels.program import replay
from nearone.kernels.torch_ops.operations import OPERATIONS
from nearone.rules.xp import Value


def evaluated(formula, *tensors, position=0, elements=0):
    """A formula's value, in torch operations."""
    kinds = ("float" if tensor.is_floating_point() else "int" for tensor in tensors)
    value = formula(
        *(Value("given", kind, label=x) for kind, x in zip(kinds, tensors, strict=True))
    )
    emitters = {name: lambda _, *x, apply=apply: apply(*x) for name, apply in OPERATIONS.items()}
    emitters |= {
        **dict.fromkeys(["given", "constant"], lambda leaf: leaf.label),
        "position": lambda _: torch.tensor(position, dtype=torch.int32),
        "element": lambda _: torch.arange(elements, dtype=torch.int32),
        "where": lambda _, *operands: torch.where(*operands),
        "broadcast": lambda _, x: x,
        "from_bits": lambda _, x: x.view(torch.float32),
    }
    return replay([value], emitters)[0]


def noise(steps, elements, tensor=0, stream=0):
    counts = torch.arange(1.0, steps + 1)[:, None]
    return evaluated(
        lambda t: rounding.noise(t, stream), counts, position=tensor, elements=elements
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_each_element_is_rounded_to_a_neighbour_without_bias_over_many_steps(dtype):
    x = torch.tensor([1.0003, -1.0003, 0.99999, 2047.3, 3.3e-5, -7.1e-7, 2e-8, 1.0, 0.0, 6.1e-5])
    steps = 400_000
    rounded = evaluated(
        lambda x, bits: rounding.round_stochastically(x, dtype, bits),
        x.expand(steps, -1),
        noise(steps, len(x)),
    )
    assert_same(rounded.to(dtype).float(), rounded)
    low, high = rounded.amin(dim=0), rounded.amax(dim=0)
    assert ((low <= x) & (x <= high)).all()
    assert (torch.nextafter(low.to(dtype), high.to(dtype)) == high).all()
    error = (rounded.double().mean(dim=0) - x).abs()
    assert (error <= 4 * 0.5 * (high - low) / math.sqrt(steps)).all()


def test_noise_is_uncorrelated_between_elements_steps_tensors_and_streams():
    steps = 50_000
    base = noise(steps, 40).double()
    others = [noise(steps, 2, tensor=1), noise(steps, 2, stream=1), base[:, :2].roll(1, 0)]
    correlations = torch.corrcoef(torch.cat([base, *others], dim=1).T).fill_diagonal_(0)
    assert correlations.abs().max() < 5 / math.sqrt(steps)


def test_bfloat16_weights_at_one_move_under_small_steps():
    p = Parameter(torch.ones(4096, dtype=torch.bfloat16))
    p.grad = torch.ones_like(p)
    optimizer = nearone.Adam([p], lr=1e-3)
    for _ in range(1000):
        optimizer.step()
    assert abs(p.float().mean()) < 0.01


def test_bfloat16_average_fades_with_beta2_close_to_one():
    p = Parameter(torch.ones(4096, dtype=torch.bfloat16))
    p.grad = torch.zeros_like(p)
    optimizer = nearone.Adam([p])
    optimizer.step()
    v = optimizer.state[p]["exp_avg_sq"].fill_(1)
    for _ in range(200):
        optimizer.step()
    assert v.float().mean().item() == pytest.approx(0.999**200, abs=0.002)


@pytest.mark.parametrize("backend", ["fused", "triton"], indirect=True)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_back_ends_round_alike(dtype, backend, monkeypatch):
    def run():
        # Powers of two, so that fusing a product with its sum changes nothing.
        optimizer = nearone.SGD(parameters([(3, 50_001), (7,)], dtype), lr=2**-7, momentum=0.5)
        train(optimizer, range(3))
        return snapshot(optimizer)

    fused = run()
    monkeypatch.setattr(tasks, "kernel_takes", lambda *_: False)
    assert_same(run(), fused)


def test_float16_state_of_torchs_is_widened():
    theirs = torch.optim.Adam(params := parameters(dtype=torch.float16), eps=1e-3)
    train(theirs, range(2))
    ours = nearone.Adam(params)
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours.state[params[0]]["exp_avg_sq"], theirs.state[params[0]]["exp_avg_sq"].float())


def test_measures_are_exact_and_the_sharp_bound_holds_on_rounded_weights():
    optimizer = nearone.SGD(parameters([(500,)], torch.bfloat16), lr=0.01)
    with nearone.Monitor(optimizer, level="full", window=16) as monitor:
        path = Trajectory(optimizer).run(50)
    bounds = {bound.name: bound for bound in monitor.bounds() if bound.measure == "gradient"}
    assert monitor.measure("gradient") == pytest.approx(path.measure("gradient"), rel=1e-5)
    assert bounds["sharp"].value >= monitor.measure("gradient")
    assert "16-bit" in bounds["lean"].status
