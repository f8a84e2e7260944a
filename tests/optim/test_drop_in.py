"""What other libraries expect of an optimizer of torch's."""

import copy
import decimal
import fractions
import io
import math

import jsonargparse
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf
from support.pairs import (
    assert_near,
    assert_same,
    parameters,
    parameters_of,
    set_gradients,
    snapshot,
    train,
)
from torch.optim import lr_scheduler

import nearone
from nearone.optim import checkpoints


def reloaded(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def test_each_twin_is_a_subclass_of_torchs(drop_in):
    assert isinstance(drop_in.build(parameters()), getattr(torch.optim, drop_in.cls.__name__))
    assert not isinstance(nearone.Adam(parameters()), torch.optim.AdamW)


def test_signature_parses_as_lightnings_command_line_reads_it(variant):
    parser = jsonargparse.ArgumentParser(exit_on_error=False)
    parser.add_class_arguments(variant.cls, "optimizer", skip={"params"})
    given = parser.parse_args(["--optimizer.lr=0.5", "--optimizer.max_grad_norm=2"]).optimizer
    group = variant.cls(parameters(), **given.as_dict()).param_groups[0]
    assert (group["lr"], group["max_grad_norm"]) == (0.5, 2)
    assert "monotone" not in group


def test_linear_decay_to_zero_runs_to_its_end():
    rates = []
    for length in range(1, 12):
        optimizer = nearone.AdamW(parameters())
        scheduler = lr_scheduler.LinearLR(optimizer, 0.1, end_factor=0, total_iters=length)
        for seed in range(length + 2):
            train(optimizer, [seed])
            scheduler.step()
        rates.append(optimizer.param_groups[0]["lr"])
    assert min(rates) < 0


class TextLike(str):
    pass


@pytest.mark.parametrize(
    "betas",
    [
        OmegaConf.create({"betas": [0.5, 0.75], "secret": 1}).betas,
        np.array([0.5, 0.75]),
        [np.float32(0.5), fractions.Fraction(3, 4)],
        (decimal.Decimal("0.5"), np.float64(0.75)),
    ],
    ids=["OmegaConf", "array", "list", "tuple"],
)
@pytest.mark.parametrize("given_to", ["constructor", "group", "live group"])
def test_checkpoints_hold_only_plain_data(betas, given_to):
    own = {"betas": betas, "lr": np.float64(0.25), "amsgrad": np.True_}
    own["bias_correction"] = TextLike("none")
    group = {"params": parameters(), "about": OmegaConf.create({"layers": [1, 2]})}
    optimizer = nearone.Adam(
        [group | own if given_to == "group" else group], **own if given_to == "constructor" else {}
    )
    if given_to == "live group":
        optimizer.param_groups[0].update(own)
    train(optimizer, range(1))
    saved = reloaded(optimizer)["param_groups"][0]
    assert (tuple(saved["betas"]), saved["lr"], saved["amsgrad"]) == ((0.5, 0.75), 0.25, True)
    assert (saved["bias_correction"], saved["about"]) == ("none", {"layers": (1, 2)})


def test_checkpoint_has_its_counts_on_the_cpu(monkeypatch):
    """The meta device stands in for a GPU."""
    monkeypatch.setattr(torch.Tensor, "cpu", lambda x: torch.full(x.shape, 7.0, dtype=x.dtype))
    live = {"step": torch.zeros((), dtype=torch.float64, device="meta"), "exp_avg": torch.ones(2)}
    saved = checkpoints.portable({"state": {0: live}, "param_groups": []})["state"][0]
    assert (saved["step"].item(), saved["exp_avg"]) == (7, live["exp_avg"])
    assert live["step"].is_meta


@pytest.mark.parametrize("cls", [nearone.AdaFom, nearone.GenericAdam])
def test_cyclic_schedulers_move_the_momentum(cls):
    cycled, by_hand = cls(parameters()), cls(parameters())
    scheduler = lr_scheduler.OneCycleLR(cycled, 0.05, total_steps=10)
    for seed in range(9):
        group = cycled.param_groups[0]
        by_hand.param_groups[0].update(lr=group["lr"], beta1=group["momentum"])
        for optimizer in (cycled, by_hand):
            train(optimizer, [seed])
        scheduler.step()
    assert_same(snapshot(cycled), snapshot(by_hand))
    assert "momentum" not in by_hand.param_groups[0]


def quantised(tensor):
    return torch.zeros_like(tensor, dtype=torch.uint8)


FOREIGN_STATES = {
    "bitsandbytes": lambda p: {"__bnb_optimizer_quant_state__": {"state1": quantised(p)}},
    "in a list": lambda p: {"moments": [p.detach(), p.detach()]},
    "as bytes under our keys": lambda p: dict.fromkeys(["exp_avg", "exp_avg_sq"], quantised(p)),
    "only the count": lambda p: {},
}


@pytest.mark.parametrize("foreign", FOREIGN_STATES.values(), ids=FOREIGN_STATES)
def test_foreign_state_is_refused(foreign):
    optimizer = nearone.AdamW(params := parameters())
    train(optimizer, range(2))
    before = snapshot(optimizer)
    state = {index: {"step": 500, **foreign(p)} for index, p in enumerate(params)}
    with pytest.raises(ValueError, match="kind of optimizer"):
        optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    assert_same(snapshot(optimizer), before)


@pytest.mark.parametrize("style", ["one group at a time", "emptied groups", "flat only"])
@pytest.mark.parametrize("needs", ["max_grad_norm", "a monitor", None])
def test_partitions_that_are_stepped_one_at_a_time(style, needs):
    """As DeepSpeed's ZeRO does. Only what needs the whole model is refused."""
    groups = [{"params": parameters()}, {"params": parameters()}]
    optimizer = nearone.SGD(groups, lr=1, max_grad_norm=1.0 if needs == "max_grad_norm" else None)
    if needs == "a monitor":
        nearone.Monitor(optimizer)
    flat = [torch.zeros(46, requires_grad=True) for _ in groups]
    for group, partition in zip(groups, flat, strict=True):
        group["params"] = [partition]
    if style == "one group at a time":
        optimizer.param_groups = groups[:1]
    elif style == "emptied groups":
        groups[1]["params"] = []
    flat[0].grad = torch.ones(46)
    if needs:
        with pytest.raises(ValueError, match=f"DeepSpeed does, so {needs}"):
            optimizer.step()
    else:
        optimizer.step()
    assert (flat[0] == (0 if needs else -1)).all()


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    name=st.sampled_from(["Adam", "AdamW", "NAdam", "RAdam", "Adamax", "RMSprop", "Adagrad"]),
    eps=st.integers(-37, 2),
    scale=st.floats(-36, 17),
    silent_from=st.sampled_from([1, 10]),
)
@example(name="Adam", eps=-20, scale=math.log10(3e-18), silent_from=10)
@example(name="Adam", eps=-30, scale=-18, silent_from=10)
@example(name="Adam", eps=-30, scale=-19, silent_from=1)
@example(name="Adam", eps=-12, scale=-17.5, silent_from=10)
def test_any_eps_and_scale_of_gradient_step_as_in_torch(name, eps, scale, silent_from):
    """Where v is a few subnormal units, torch itself is coarse, and float64 says by how much."""
    moves = []
    for module, dtype in (
        (nearone, torch.float32),
        (torch.optim, torch.float32),
        (torch.optim, None),
    ):
        p = torch.zeros(35, dtype=dtype or torch.float64)
        optimizer = getattr(module, name)([p], lr=1e-3, eps=10.0**eps)
        for step in range(10):
            set_gradients([noise := torch.zeros(35)], step)
            p.grad = ((1 + 0.1 * noise.grad) * 10.0**scale * (step < silent_from)).to(p.dtype)
            optimizer.step()
        moves.append(p.double())
    ours, theirs, exact = moves
    allowed = (theirs - exact).abs().max() + 1e-4 * exact.abs().max() + 1e-36
    assert (ours - theirs).abs().max() <= allowed


class Registered:
    def __init_subclass__(cls, name=None):
        cls.name = name


class Subclass(nearone.SGD, Registered, name="mine"):
    """All of this works on torch's class."""

    def __init__(self, params):
        super().__init__(params, lr=0.5, momentum=0.5)
        self._step, self.defaults["alpha"] = 0, 5
        for p in self.param_groups[0]["params"]:
            self.state[p]["old"] = p.detach().clone()

    def __getstate__(self):
        return vars(self)


def test_subclass_with_names_and_state_of_its_own():
    theirs = torch.optim.SGD(parameters(), lr=0.5, momentum=0.5)
    train(ours := Subclass(parameters()), range(2))
    del ours.defaults["alpha"]
    train(ours := copy.deepcopy(ours), range(2, 4))
    train(theirs, range(4))
    assert_near(parameters_of(ours), parameters_of(theirs))
    assert ours.name == "mine"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
def test_step_count_in_shared_memory_is_shared(dtype):
    """As in A3C, where each worker's optimizer has the same tensors for its state."""
    moved = []
    for module in nearone, torch.optim:
        weights, count = torch.zeros(3), torch.zeros(1, dtype=dtype).share_memory_()
        state = {"step": count, "exp_avg": torch.zeros(3), "exp_avg_sq": torch.zeros(3)}
        workers = [module.Adam([weights], lr=1.0) for _ in range(2)]
        for worker in workers:
            worker.state[weights] = dict(state)
        for seed in range(10):
            train(workers[seed % 2], [seed])
        assert count == 10
        moved.append(weights)
    torch.testing.assert_close(*moved)
