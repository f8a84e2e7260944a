"""Against other libraries' implementations, in float64."""

import jax
import numpy as np
import optax
import pytest
import pytorch_optimizer
import torch
from support import loops
from support.pairs import Pair, assert_near, parameters, set_gradients
from support.variants import Variant

import nearone


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda ps: nearone.Adam(ps, lr=0.01, monotone=True), optax.amsgrad(0.01)),
        (lambda ps: nearone.Yogi(ps, lr=0.01), optax.yogi(0.01)),
        (lambda ps: nearone.AdaBelief(ps, lr=0.01), optax.adabelief(0.01)),
        (
            lambda ps: nearone.AdaBelief(ps, lr=0.01, eps=1e-3, weight_decay=0.1),
            optax.chain(
                optax.add_decayed_weights(0.1), optax.adabelief(0.01, eps=1e-3, eps_root=1e-3)
            ),
        ),
        (
            lambda ps: nearone.Yogi(ps, lr=0.01, weight_decay=0.1, decoupled_weight_decay=True),
            optax.chain(optax.scale_by_yogi(), optax.add_decayed_weights(0.1), optax.scale(-0.01)),
        ),
    ],
    ids=["monotone", "yogi", "adabelief", "adabelief with L2", "yogi decoupled"],
)
def test_matches_optax(ours, theirs):
    (p,) = params = parameters([(50,)], torch.float64)
    optimizer = ours(params)
    with jax.enable_x64():
        weights = jax.numpy.array(p.detach().numpy().copy())
        state, update = theirs.init(weights), jax.jit(theirs.update)
        for step in range(300):
            set_gradients(params, step)
            p.grad *= 0.1 if step % 100 > 20 else 1  # so that v both rises and falls
            changes, state = update(jax.numpy.array(p.grad.numpy()), state, weights)
            weights = weights + changes
            optimizer.step()
    np.testing.assert_allclose(p.detach(), weights, rtol=1e-10)


@pytest.mark.parametrize("partial", [0.5, 0.25, 0.125, 0.375, 1 / 32, 0.2])
def test_padam_matches_pytorch_optimizer_while_v_rises(partial):
    ours, theirs = (parameters(dtype=torch.float64) for _ in range(2))
    for params, cls in (ours, nearone.Padam), (theirs, pytorch_optimizer.PAdam):
        optimizer = cls(params, lr=0.01, partial=partial, weight_decay=0)
        for step in range(20):
            set_gradients(params, 0)
            for p in params:
                p.grad *= (-1.1) ** step
            optimizer.step()
    assert_near(ours, theirs)


def test_reddis_amsgrad_has_no_correction():
    keywords = {"amsgrad": True, "bias_correction": "none"}
    Pair(Variant("", nearone.Adam, keywords, loops.algorithm_1)).run(50)


def test_generic_adam_with_theta_and_r_of_one_is_adafom():
    Pair(Variant("", nearone.GenericAdam, {"s": 0.5}, loops.adafom)).run(50)


def test_product_correction_stays_right_when_beta1_jumps():
    """Under a constant gradient, a rightly corrected step is the learning rate."""

    def step_after_the_jump(**keywords):
        p = torch.zeros(1, dtype=torch.float64)
        p.grad = torch.ones_like(p)
        optimizer = nearone.Adam([p], lr=1.0, betas=(0.5, 0.999), eps=0, **keywords)
        for beta1 in [0.5] * 39 + [0.999]:
            before, optimizer.param_groups[0]["betas"] = p.item(), (beta1, 0.999)
            optimizer.step()
        return before - p.item()

    assert step_after_the_jump() == pytest.approx(1 / (1 - 0.999**40))  # 25 times too long
    assert step_after_the_jump(bias_correction="product") == pytest.approx(1)


def test_product_correction_takes_over_from_a_checkpoint_without_it():
    pair = Pair(Variant("", nearone.Adam))
    pair.run(5)
    saved = pair.ours.state_dict()
    pair.ours = nearone.Adam(pair.params, bias_correction="product")
    pair.ours.load_state_dict(saved)
    pair.run(5)


def test_centred_rmsprop_survives_a_constant_gradient():
    p = torch.zeros(1000)
    p.grad = torch.linspace(0.1, 3, 1000)
    optimizer = nearone.RMSprop([p], alpha=0.9, centered=True)
    for _ in range(300):
        optimizer.step()
    assert p.isfinite().all()


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda ps: nearone.SGD(ps, nesterov=True), ValueError, "requires a momentum"),
        (lambda ps: nearone.SGD(ps, momentum=-1), ValueError, "Invalid momentum"),
        (lambda ps: nearone.SGD(ps, monotone=True), TypeError, "no keyword 'monotone'"),
        (lambda ps: nearone.SGD([{"params": ps, "beta2_power": 1}]), ValueError, "no use for"),
        (lambda ps: nearone.RMSprop(ps, alpha=1.5), ValueError, "Invalid alpha"),
        (lambda ps: nearone.Padam(ps, partial=0.6), ValueError, "Invalid partial"),
        (lambda ps: nearone.GenericAdam(ps, theta=2), ValueError, "Invalid theta"),
        (lambda ps: nearone.AdaBelief(ps, beta2_power=1), ValueError, "needs monotone=True"),
    ],
)
def test_bad_settings(build, error, message):
    with pytest.raises(error, match=message):
        build(parameters())
