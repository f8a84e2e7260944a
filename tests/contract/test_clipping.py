import math

import pytest
import torch
from support.pairs import (
    assert_near,
    assert_same,
    parameters,
    set_gradients,
    snapshot,
    tensors,
    train,
    widened,
)
from torch.nn import Parameter

import nearone


@pytest.mark.core
def test_equals_clip_grad_norm_and_then_a_step(variant):
    params = parameters([(9000,), (3, 4), (2,)]) + parameters([(5,)], torch.complex64)
    params += [Parameter(tensors([(4, 6)], torch.float64)[0].float()[:, ::2])]
    twins = [Parameter(widened(p)) for p in params]
    ours = variant.build([{"params": params[:2]}, {"params": params[2:]}], max_grad_norm=20.0)
    theirs = variant.reference(twins)
    assert ours.grad_norm is None
    for step, size in enumerate([1, 0.01, 30, 0, 1]):
        set_gradients(params, step)
        for p, twin in zip(params, twins, strict=True):
            twin.grad = widened(p.grad.mul_(size))
        if step == 2:
            params[2].grad = twins[2].grad = None
        untouched = params[0].grad.clone()
        norm = torch.nn.utils.clip_grad_norm_(twins, 20.0)
        ours.step()
        theirs.step()
        assert ours.grad_norm.item() == pytest.approx(norm.item(), rel=1e-6)
        assert_same(params[0].grad, untouched)
    assert_near(params, twins)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_non_finite_norm_skips_the_step_and_says_so(variant, bad, steps_before):
    params = parameters()
    optimizer, unbroken = (variant.build(ps, max_grad_norm=1.0) for ps in (params, parameters()))
    train(optimizer, range(steps_before))
    set_gradients(params, 9)
    params[1].grad[4] = bad
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert not optimizer.grad_norm.isfinite()
    train(optimizer, range(steps_before, 4))
    train(unbroken, range(4))
    assert_same(snapshot(optimizer), snapshot(unbroken))


def test_limit_can_change_mid_run_but_groups_must_agree(variant):
    params = parameters()
    groups = [{"params": params[:1]}, {"params": params[1:]}]
    optimizer, clipped_outside = variant.build(groups), variant.build(others := parameters())
    for step, limit in enumerate([None, 1.0, 0.1, None]):
        for group in optimizer.param_groups:
            group["max_grad_norm"] = limit
        train(optimizer, [step])
        assert (optimizer.grad_norm is None) == (limit is None)
        set_gradients(others, step)
        torch.nn.utils.clip_grad_norm_(others, limit or math.inf)
        clipped_outside.step()
    assert_near(params, others)
    optimizer.param_groups[0]["max_grad_norm"] = 2.0
    with pytest.raises(ValueError, match="must agree"):
        optimizer.step()
    with pytest.raises(ValueError, match="must agree"):
        variant.build([{"params": params[:1], "max_grad_norm": 1}, {"params": params[1:]}])


@pytest.mark.parametrize("cls", [nearone.SGD, nearone.Adagrad])
def test_sparse_gradient_is_clipped_by_its_coalesced_norm(cls):
    results = []
    for sparse in (False, True):
        torch.manual_seed(0)
        table = torch.nn.Embedding(10, 3, sparse=sparse)
        optimizer = cls(table.parameters(), lr=0.1, max_grad_norm=1.0)
        table(torch.tensor([1, 1, 4])).square().sum().backward()
        optimizer.step()
        results.append([table.weight, optimizer.grad_norm])
    torch.testing.assert_close(*results)


def test_monitor_records_a_skipped_step(tmp_path, backend):
    optimizer = nearone.Adam(zip("abc", params := parameters(), strict=True), max_grad_norm=1.0)
    with nearone.Monitor(optimizer, tmp_path, level="full") as monitor:
        train(optimizer, range(2))
        monitor.log(loss=1.0)
        before = monitor.measure("gradient") * monitor.steps
        params[2].grad[0] = math.nan
        with pytest.warns(RuntimeWarning, match="skipped"):
            optimizer.step()
        monitor.log(loss=math.nan)
        assert monitor.steps == (3 if backend == "triton" else 2)  # the host has not waited to see
        assert monitor.measure("gradient") * monitor.steps == pytest.approx(before, rel=1e-12)
    assert nearone.load_run(tmp_path).steps["loss"][1] == 1.0
    assert monitor.first_non_finite == (3, "c")
    assert nearone.load_run(tmp_path).events[-1] == {
        "step": 3,
        "kind": "skipped step",
        "tensor": "c",
    }
