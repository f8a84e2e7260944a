"""`nearone.Muon` against torch's, whose bf16 allows only a loose match, and against float64."""

import copy
import inspect
import io

import pytest
import torch
from support.muon import Reference, distance
from support.pairs import assert_near, assert_same, parameters, set_gradients, snapshot, train
from support.processes import run_script
from torch.nn import Parameter
from torch.optim.lr_scheduler import OneCycleLR

import nearone
from nearone.engine import directions

SHAPES = [(7, 5), (6, 20), (7, 5), (20, 6), (1, 4)]
BFLOAT16_ROUNDING = 0.05


def moves(optimizer, steps):
    params = optimizer.param_groups[0]["params"]
    start = [p.detach().clone() for p in params]
    train(optimizer, steps)
    return [p.detach() - x for p, x in zip(params, start, strict=True)]


def saved(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_signature_defaults_and_state_are_torchs():
    ours, theirs = (
        [(x.name, x.kind, x.default) for x in inspect.signature(cls).parameters.values()]
        for cls in (nearone.Muon, torch.optim.Muon)
    )
    assert ours[: len(theirs)] == theirs
    ours, theirs = nearone.Muon(parameters(SHAPES)), torch.optim.Muon(parameters(SHAPES))
    assert isinstance(ours, torch.optim.Muon)
    for optimizer in ours, theirs:
        train(optimizer, range(3))
    assert ours.state_dict()["param_groups"] == theirs.state_dict()["param_groups"]
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_coefficients": (1.875, -1.25, 0.375), "ns_steps": 12, "weight_decay": 0},
        {"ns_steps": 0, "momentum": 0},
        {"eps": 100.0, "ns_steps": 2, "lr": torch.tensor(0.01)},
    ],
    ids=str,
)
def test_steps_are_torchs_up_to_its_rounding(settings):
    shapes = [*SHAPES, (128, 320), (128, 128)]
    ours, theirs = (
        moves(cls(parameters(shapes), **settings), range(4))
        for cls in (nearone.Muon, torch.optim.Muon)
    )
    assert max(map(distance, ours, theirs)) < BFLOAT16_ROUNDING


def test_float64_follows_the_reference_under_a_scheduler(backend):
    sides = [cls(parameters(SHAPES, torch.float64), 0.01) for cls in (nearone.Muon, Reference)]
    for optimizer in sides:
        scheduler, params = OneCycleLR(optimizer, 0.1, 10), optimizer.param_groups[0]["params"]
        for step in range(5):
            set_gradients(params, step)
            params[step % 3].grad = None  # the first joins its batch late
            optimizer.step()
            scheduler.step()
    assert_near(*(side.param_groups[0]["params"] for side in sides))


def test_batches_stay_within_their_cap(monkeypatch):
    sizes, orthogonalize = [], directions.orthogonalize
    monkeypatch.setattr(directions, "_CPU_BATCH", 70)
    monkeypatch.setattr(
        directions, "orthogonalize", lambda x, s: sizes.append(len(x)) or orthogonalize(x, s)
    )
    shapes = [*[(7, 5)] * 5, (9, 9), (0, 3)]
    ours = moves(nearone.Muon(parameters(shapes, torch.float64), 0.1), range(1))
    assert sizes == [2, 2, 1, 1]
    assert_near(ours, moves(Reference(parameters(shapes, torch.float64), 0.1), range(1)))


def test_transposed_and_strided_weights(backend):
    plain = parameters([(6, 20), (6, 20)], torch.float64)
    odd = [plain[0].detach().T.contiguous().T, plain[1].detach().repeat_interleave(2, 1)[:, ::2]]
    odd = list(map(Parameter, odd))
    train(nearone.Muon(odd, 0.1), range(2))
    train(Reference(plain, 0.1), range(2))
    assert_near(odd, plain)


@pytest.mark.parametrize("saver", [nearone.Muon, torch.optim.Muon])
@pytest.mark.parametrize("loader", [nearone.Muon, torch.optim.Muon])
def test_checkpoints_pass_both_ways(saver, loader):
    first = saver(params := parameters(SHAPES), 0.02, momentum=0.8, ns_steps=4)
    train(first, range(3))
    second = loader(copy.deepcopy(params))
    second.load_state_dict(saved(first))
    errors = map(distance, moves(second, range(3, 5)), moves(first, range(3, 5)))
    assert max(errors) <= (0 if saver is loader else BFLOAT16_ROUNDING)


def test_adams_checkpoint_is_refused():
    train(adam := nearone.Adam(parameters(SHAPES)), range(1))
    with pytest.raises(ValueError, match="kind of optimizer"):
        nearone.Muon(parameters(SHAPES)).load_state_dict(adam.state_dict())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lr": -1}, "Invalid lr"),
        ({"momentum": -0.1}, "Invalid momentum"),
        ({"adjust_lr_fn": "rms"}, "'original' or 'match_rms_adamw'"),
        ({"ns_steps": 100}, "from 0 to 99"),
        ({"ns_steps": 2.5}, "whole number"),
        ({"ns_coefficients": (1, 2)}, "three finite numbers"),
        ({"ns_coefficients": (1, 2, torch.nan)}, "three finite numbers"),
        ({"state_dtype": "packed"}, "torch.bfloat16"),
    ],
    ids=str,
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        nearone.Muon(parameters(SHAPES), **settings)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        (parameters([(3,)]), r"parameter 0 of group 1 has the shape \(3,\).*for_model"),
        (parameters([(2, 3, 4)]), "only supports 2D"),
        (parameters([(2, 3)], torch.complex64), "complex"),
        (parameters([(2, 3)]) * 2, "listed twice"),
    ],
)
def test_bad_parameters_add_no_group(params, message):
    optimizer = nearone.Muon(parameters(SHAPES))
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.add_param_group({"params": iter(params)})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("fault", ["sparse", "flattened", "out of memory"])
@pytest.mark.parametrize("steps", [0, 2])
def test_failed_step_changes_nothing(fault, steps, monkeypatch):
    train(optimizer := nearone.Muon(params := parameters(SHAPES)), range(steps))
    set_gradients(params, 9)
    if fault == "sparse":
        params[-1].grad = params[-1].grad.to_sparse()
    elif fault == "flattened":
        optimizer.state.pop(params[-1], None)
        params[-1].data = torch.ones(4)
        params[-1].grad = torch.ones(4)
    else:
        monkeypatch.setattr(directions, "orthogonalize", lambda *_: torch.empty(2**60))
    before = snapshot(optimizer)
    with pytest.raises((RuntimeError, ValueError), match=r"sparse|flattened|alloc"):
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_autocast_and_inference_mode_change_nothing():
    plain, other = nearone.Muon(parameters(SHAPES)), nearone.Muon(parameters(SHAPES))
    train(plain, range(3))
    with torch.autocast("cpu"):
        train(other, [0])
    other.engine.drop_plan()
    with torch.inference_mode():
        train(other, [1])
    train(other, [2])
    assert_same(snapshot(other), snapshot(plain))


def test_dynamo_is_not_imported():
    script = """
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
        model(torch.ones(3)).sum().backward()
        nearone.Muon.for_model(model).step()
        assert "torch._dynamo" not in sys.modules
    """
    run_script(script)
