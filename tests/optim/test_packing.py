"""Packed state over long runs and through checkpoints. tests/contract has it on each back end."""

import copy
import math

import pytest
import torch
from support.pairs import assert_near, assert_same, parameters, parameters_of, snapshot, train
from torch.nn import Parameter

import nearone


class SideBySide:
    """Packed Adam and torch's, at a rate of 1 and from 0, so that the weights are the last step."""

    def __init__(self, size, **settings):
        self.steps = torch.zeros(2, size)
        self.params = list(self.steps)
        self.ours = nearone.Adam(self.params[:1], lr=1.0, state_dtype="packed", **settings)
        self.theirs = torch.optim.Adam(self.params[1:], lr=1.0, fused=True, **settings)

    def step(self, gradient):
        self.steps.zero_()
        self.params[0].grad = self.params[1].grad = gradient
        self.ours.step()
        self.theirs.step()
        return self.steps


def decoded(state):
    """The stored format, as the manual describes it."""
    word = state["packed_moments"].long() % 2**16
    sign, exponent, mantissa, code = word >> 15, word >> 7 & 255, word >> 5 & 3, word & 31
    v = torch.where(exponent > 0, 2.0 ** (exponent.double() - 127) * (1 + mantissa / 4), 0)
    y = 2.0 ** (code >> 2) * (1 + (code & 3) / 4)
    r = 2.0 ** (exponent // 2 - 63).double()
    return (1 - 2 * sign) * (y - 1) * state["packed_unit"] * r, v


@pytest.mark.parametrize(("beta2", "steps"), [(0.999, 6000), (0.9999, 30_000)])
def test_mean_step_follows_float32_after_gradients_shrink_tenfold(beta2, steps):
    run, generator = SideBySide(512, betas=(0.9, beta2)), torch.Generator().manual_seed(0)
    scale = 10 ** torch.linspace(-3, 0, 256).repeat(2)
    sizes = []
    for block in range(steps // 500):
        scale[:256] *= 0.1 if block == steps // 2000 else 1
        gradients = (torch.randn(500, 512, generator=generator) + 0.3) * scale
        sizes.append(sum(run.step(g).abs() for g in gradients).view(2, 2, -1).mean(dim=2))
    ours, theirs = torch.stack(sizes).unbind(dim=1)
    assert theirs[-1, 0] > 1.9 * theirs[steps // 2000, 0], "v has had time to fall"
    assert (ours / theirs - 1).abs().max() < 0.1


@pytest.mark.parametrize("scale", [1e-17, 1e-10, 1.0, 1e6, 1e17])
def test_steps_are_as_accurate_at_any_scale(scale):
    run, generator = SideBySide(2000, eps=1e-30), torch.Generator().manual_seed(0)
    for _ in range(60):
        ours, theirs = run.step(scale * torch.randn(2000, generator=generator))
    assert (ours - theirs).norm() < 0.3 * theirs.norm()  # the rounding's own is 0.27
    assert (ours @ theirs / (theirs @ theirs)).item() == pytest.approx(1, rel=0.04)


PATTERNS = {
    "rare rows": lambda t, g: g * (torch.arange(len(g)) % 400 == t % 400),
    "a huge spike": lambda t, g: g * (1e15 if t == 1000 else 1e-3),
    "an overflow": lambda t, g: g * (1e30 if t == 1000 else 1),
    "zeros, then a steady gradient": lambda t, g: g if t < 5 else g.abs() * 0 + (t > 1800),
    "below float32's squares": lambda t, g: g * (1e-19 if t % 300 == 0 else 1e-23),
}


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(("beta2", "eps"), [(0.999, 1e-8), (0.9999, 1e-37)])
def test_no_step_exceeds_what_float32_allows(pattern, beta2, eps):
    p, generator = torch.zeros(800), torch.Generator().manual_seed(0)
    optimizer = nearone.Adam([p], 1.0, (0.9, beta2), eps, state_dtype="packed")
    largest = torch.zeros(800)
    for t, g in enumerate(torch.randn(2000, 800, generator=generator)):
        p.zero_().grad = PATTERNS[pattern](t, g)
        optimizer.step()
        largest = torch.maximum(largest, p.abs())
    bound = 0.1 / math.sqrt((1 - beta2) * (1 - 0.9**2 / beta2))  # by Cauchy-Schwarz
    if pattern != "below float32's squares":  # where float32's own v is 0, and it has no bound
        assert largest.max() <= bound
    assert largest.isfinite().all()


def test_momentum_dies_out_over_a_run_of_zeros():
    run = SideBySide(1000)
    for t in range(300):
        ours, _ = run.step(torch.full((1000,), float(t < 20)))
    assert not ours.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_state_takes_two_bytes_a_weight(dtype):
    optimizer = nearone.AdamW(params := parameters([(40, 50)], dtype), state_dtype="packed")
    train(optimizer, range(2))
    assert sum(x.nbytes for x in optimizer.state[params[0]].values()) == 2 * 2000 + 16


@pytest.mark.parametrize("steps", [1, 30])
@pytest.mark.parametrize("name", ["AdamW", "NAdam", "Adamax"])
def test_checkpoint_of_torch_loads_and_there_is_a_way_back(name, steps):
    theirs = getattr(torch.optim, name)(parameters([(70, 50)]))
    train(theirs, range(steps))
    ours = getattr(nearone, name)(copy.deepcopy(parameters_of(theirs)), state_dtype="packed")
    untouched = snapshot(theirs)
    ours.load_state_dict(theirs.state_dict())
    assert_same(snapshot(theirs), untouched)
    before, back = snapshot(ours), ours.unpacked_state_dict()
    assert_same(snapshot(ours), before)
    assert back["param_groups"] == theirs.state_dict()["param_groups"]
    assert back["state"][0].keys() == untouched[1][0].keys()
    for key, exact in untouched[1][0].items():
        assert (back["state"][0][key] - exact).norm() <= 0.12 * exact.norm()

    theirs.load_state_dict(back)
    for optimizer in (ours, theirs):
        train(optimizer, [99])
    assert_near(parameters_of(ours), parameters_of(theirs))


def test_words_are_as_documented():
    optimizer = nearone.Adam(params := parameters([(3000,)]), state_dtype="packed")
    for _ in range(3):
        params[0].grad = params[0].detach() * 10 ** torch.linspace(-12, 12, 3000)
        optimizer.step()
    plain = optimizer.unpacked_state_dict()["state"][0]
    moments = plain["exp_avg"].double(), plain["exp_avg_sq"].double()
    torch.testing.assert_close(moments, decoded(optimizer.state[params[0]]), rtol=1e-5, atol=0)


def test_packing_can_begin_and_end_in_mid_run():
    ours, plain = (nearone.Adam(parameters(), state_dtype="float32") for _ in range(2))
    for seed, state_dtype in enumerate(["float32", "packed", "packed", None]):
        ours.param_groups[0]["state_dtype"] = state_dtype
        for optimizer in (ours, plain):
            train(optimizer, [seed])
        assert ("exp_avg" in ours.state_dict()["state"][0]) == (state_dtype != "packed")
    torch.testing.assert_close(parameters_of(ours), parameters_of(plain), rtol=0, atol=5e-4)

    packed = nearone.Adam(parameters(), state_dtype="packed")
    packed.load_state_dict(plain.state_dict())  # whose groups name float32
    assert "packed_moments" in packed.state_dict()["state"][0]


def test_loading_makes_no_temporary_the_size_of_the_model(monkeypatch):
    monkeypatch.setattr("nearone.kernels.layout._CPU_SLICE", 10_000)
    theirs = torch.optim.AdamW(params := parameters([(200, 1000)]))
    train(theirs, [0])
    ours = nearone.AdamW(params, state_dtype="packed")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        ours.load_state_dict(theirs.state_dict())
    sizes = sorted(event.self_cpu_memory_usage for event in profile.function_events)
    assert sizes[-1] == 2 * 200_000
    assert sizes[-2] <= 4 * 10_000


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state.pop("packed_unit"), "lacks.*packed_unit"),
        (lambda state: state.update(packed_unit=math.nan), "damaged"),
        (lambda state: state.update(packed_moments=torch.zeros(7, 5)), "has been cast"),
        (lambda state: state.update(packed_moments=torch.zeros(3).short()), r"is \(3,\)"),
    ],
)
def test_damaged_checkpoint_changes_nothing(damage, message):
    optimizer = nearone.Adam(parameters(), state_dtype="packed")
    train(optimizer, range(2))
    before, saved = snapshot(optimizer), copy.deepcopy(optimizer.state_dict())
    damage(saved["state"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


def test_what_cannot_be_packed_says_so():
    for cls in nearone.SGD, nearone.RMSprop, nearone.Adagrad, nearone.ScheduleFreeAdamW:
        with pytest.raises(ValueError, match=r"does not have both.*bfloat16"):
            cls(parameters(), state_dtype="packed")
    with pytest.raises(ValueError, match="Autograd cannot follow"):
        nearone.Adam(parameters(), state_dtype="packed", differentiable=True)


def test_monitor_gives_only_the_bounds_that_allow_for_a_rounded_momentum():
    optimizer = nearone.Adam([Parameter(torch.ones(50))], lr=0.1, state_dtype="packed")
    with nearone.Monitor(optimizer, level="full") as monitor:
        train(optimizer, range(20))
    assert all(x.value is None or x.value >= x.measured for x in monitor.bounds())
    assert any(x.value is None and "m is rounded" in x.status for x in monitor.bounds())
