import inspect

import pytest
import torch
from support.pairs import Pair, assert_near, assert_same, parameters, set_gradients, snapshot, train
from support.variants import VARIANTS
from torch.optim import lr_scheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

import nearone


def test_every_public_optimizer_is_under_contract():
    public = [getattr(nearone, name) for name in nearone.__all__]
    classes = {x for x in public if isinstance(x, type) and issubclass(x, torch.optim.Optimizer)}
    # Muon takes only matrices and is not elementwise, so it has its own suite in tests/muon.
    assert classes == {nearone.Muon, *(variant.cls for variant in VARIANTS)}


def test_signature_and_defaults_are_torchs(drop_in):
    twin = getattr(torch.optim, drop_in.cls.__name__)
    ours, theirs = (inspect.signature(cls).parameters for cls in (drop_in.cls, twin))
    described = [[(p.name, p.kind, p.default) for p in side.values()] for side in (ours, theirs)]
    assert described[0][: len(theirs)] == described[1]
    assert all(kind >= inspect.Parameter.KEYWORD_ONLY for _, kind, _ in described[0][len(theirs) :])
    assert drop_in.cls(parameters()).defaults == twin(parameters()).defaults


def test_rebuilds_from_its_defaults(variant):
    optimizer = variant.build(parameters())
    assert variant.cls(parameters(), **optimizer.defaults).defaults == optimizer.defaults


@pytest.mark.parametrize("flag", ["foreach", "fused", "capturable", "differentiable"])
def test_implementation_flags_change_nothing(drop_in, flag):
    if flag not in inspect.signature(drop_in.cls).parameters:
        pytest.skip("torch's has no such flag")
    plain, flagged = ([p.detach() for p in parameters()] for _ in range(2))
    train(drop_in.build(plain), range(5))
    train(drop_in.build(flagged, **{flag: True}), range(5))
    torch.testing.assert_close(flagged, plain, rtol=0, atol=3e-7)


def test_closure_runs_first_with_gradients_on(variant):
    (p,) = parameters([(3,)])
    start = p.detach().clone()

    def closure():
        loss = (p * p).sum()
        loss.backward()
        return loss

    with torch.no_grad():
        loss = variant.build([p]).step(closure)
        assert not torch.is_grad_enabled()
    assert loss == (start * start).sum()
    assert (p != start).all()


def test_hooks_and_the_profiler_see_the_step(variant):
    optimizer, calls = variant.build(parameters()), []
    for name, register in [
        ("pre", optimizer.register_step_pre_hook),
        ("post", optimizer.register_step_post_hook),
        ("global", register_optimizer_step_post_hook),
    ]:
        with register(lambda *_, name=name: calls.append(name)):
            train(optimizer, range(1))
    train(optimizer, range(1))
    assert calls == ["pre", "post", "global"]
    with torch.autograd.profiler.profile() as profile:
        optimizer.step()
        optimizer.zero_grad()
    seen = {event.name for event in profile.function_events}
    assert {f"Optimizer.{x}#{variant.cls.__name__}.{x}" for x in ("step", "zero_grad")} <= seen


def test_zero_grad_drops_or_zeroes_the_gradients_of_every_group(variant):
    params = parameters()
    optimizer = variant.build([{"params": params[:1]}, {"params": params[1:]}])
    train(optimizer, range(1))
    optimizer.zero_grad(set_to_none=False)
    assert not any(p.grad.any() for p in params)
    optimizer.zero_grad()
    assert all(p.grad is None for p in params)


def test_checkpoint_hooks_see_the_whole_state(variant):
    optimizer, seen = variant.build(parameters()), []
    train(optimizer, range(2))
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(len(o.state)))
    count = len(optimizer.state)
    optimizer.load_state_dict(optimizer.state_dict())
    assert seen == [count, count]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda o: lr_scheduler.CosineAnnealingLR(o, 20),
        lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 20),
        lambda o: lr_scheduler.OneCycleLR(
            o, 0.05, 30, cycle_momentum="betas" in o.defaults, max_momentum=0.9
        ),
    ],
    ids=["cosine", "warm-up from zero", "one cycle"],
)
def test_lr_schedulers(variant, schedule):
    pair = Pair(variant)
    schedulers = [schedule(pair.ours), schedule(pair.theirs)]
    for _ in range(25):
        pair.run(1)
        for scheduler in schedulers:
            scheduler.step()


def test_tensor_settings_changed_in_place(variant):
    pair = Pair(variant)
    ours, theirs = pair.ours.param_groups[0], pair.theirs.param_groups[0]
    ours["lr"] = torch.tensor([0.5])
    if has_betas := "betas" in ours:
        ours["betas"] = (torch.tensor(0.5), torch.tensor(0.96875))
    for value in (2**-4, 2**-6, 2**-5):
        ours["lr"].fill_(value)
        theirs["lr"] = value
        if has_betas:
            ours["betas"][0].fill_(8 * value)
            theirs["betas"] = (8 * value, 0.96875)
        pair.run(2)


def test_weight_decay_switched_on_mid_run(variant):
    pair = Pair(variant, weight_decay=0)
    pair.run(3)
    for optimizer in (pair.ours, pair.theirs):
        optimizer.param_groups[0]["weight_decay"] = 0.3
    pair.run(3)


def test_differentiable_step_has_the_right_derivatives(drop_in):
    def stepped(start, gradient, lr):
        p = start.clone()
        optimizer = drop_in.build([p], lr=lr, differentiable=True)
        for scale in (1.0, -0.4, 2.0):
            p.grad = gradient * scale + 0.1 * p
            optimizer.step()
        return p

    start, gradient = parameters([(3,), (3,)], torch.float64)
    lr = torch.tensor(0.1, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(stepped, (start, gradient, lr))


def test_grad_scaler_skips_cleanly(variant):
    optimizer = variant.build(params := parameters())
    plain = variant.build(plain_params := parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
    for step in range(4):
        set_gradients(params, step)
        for p in params:
            p.grad = scaler.scale(p.grad)
        before = snapshot(optimizer)
        if step == 2:
            params[1].grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        if step == 2:
            assert_same(snapshot(optimizer), before)
    train(plain, [0, 1, 3])
    assert_near(params, plain_params)
