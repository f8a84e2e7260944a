"""What only a real GPU can show. `make gpu` runs these and the GPU benchmark."""

import math
from contextlib import contextmanager

import pytest
import torch
from support.muon import distance
from support.pairs import assert_near, assert_same, parameters, set_gradients, snapshot, train
from torch.nn import Parameter

import nearone

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
SHAPES = [(3, 50_001), (4096,), (5,), ()]


def on_gpu(dtype=torch.float32):
    return [Parameter(p.detach().cuda()) for p in parameters(SHAPES, dtype)]


def on_host(tensors):
    return [tensor.detach().cpu() for tensor in tensors]


@contextmanager
def host_never_waits():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_gpu_agrees_with_the_cpu(variant, dtype, eager_positions):
    sides, measures = [on_gpu(dtype), parameters(SHAPES, dtype)], []
    for params in sides:
        optimizer = variant.build(params, max_grad_norm=100.0)
        with nearone.Monitor(optimizer, level="full", window=4) as monitor:
            train(optimizer, range(10))
        measures.append(monitor.measure("gradient"))
    assert not eager_positions
    assert_near(on_host(sides[0]), sides[1])
    assert measures[0] == pytest.approx(measures[1], rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_gpu_rounds_as_the_cpu_does(dtype):
    sides = [on_gpu(dtype), parameters(SHAPES, dtype)]
    for params in sides:
        train(nearone.SGD(params, lr=2**-7, momentum=0.5), range(5))
    assert_same(on_host(sides[0]), on_host(sides[1]))


def test_monitor_changes_no_bit(variant):
    plain, watched = variant.build(on_gpu()), variant.build(on_gpu())
    with nearone.Monitor(watched, level="full"):
        for optimizer in (plain, watched):
            train(optimizer, range(5))
    assert_same(snapshot(watched), snapshot(plain))


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_step_makes_the_host_wait_for_nothing():
    lr = torch.tensor(0.01, device="cuda")
    optimizer = nearone.AdamW(params := on_gpu(), lr=lr, max_grad_norm=1.0)
    with nearone.Monitor(optimizer, level="full") as monitor:
        train(optimizer, range(3))
        with host_never_waits():
            for _ in range(5):
                for p in params:
                    p.grad = torch.randn_like(p)
                optimizer.step()
                monitor.log(loss=params[0].sum())
    assert monitor.steps == 8


def test_non_finite_norm_skips_on_the_gpu_and_says_so_later():
    optimizer = nearone.AdamW(params := on_gpu(), max_grad_norm=1.0)
    train(optimizer, range(2))
    before = snapshot(optimizer)
    params[1].grad[7] = math.inf
    with pytest.warns(RuntimeWarning, match="skipped"):  # noqa: PT031
        optimizer.step()
        torch.cuda.synchronize()
        optimizer.step()
    assert_same(snapshot(optimizer), before)


def test_cuda_graph_replays_follow_the_schedules():
    keywords = nearone.theorem_settings("3.6") | {"max_grad_norm": 50.0, "capturable": True}
    rate = torch.tensor(2**-5, device="cuda")
    graphed = nearone.AdamW(params := on_gpu(), lr=rate, **keywords)
    plain = nearone.AdamW(twins := on_gpu(), lr=2**-5, **keywords)
    for optimizer in (graphed, plain):
        train(optimizer, range(2))
    set_gradients(params, 0)  # new addresses, as a captured backward pass gives
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        graphed.step()
    for step in range(2, 8):
        plain.param_groups[0]["lr"] = rate.fill_(2.0**-step).item()
        train(plain, [step])
        for p, twin in zip(params, twins, strict=True):
            p.grad.copy_(twin.grad)
        graph.replay()
    assert_same(snapshot(graphed), snapshot(plain))


def test_offsets_past_2_to_the_31():
    p = torch.zeros(2**31 + 8, dtype=torch.bfloat16, device="cuda")
    p.grad = torch.ones_like(p)
    nearone.SGD([p], lr=0.5).step()
    assert p.min() == p.max() == -0.5


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, 0.05)])
def test_muon_agrees_with_the_cpu_and_never_waits(dtype, tolerance, eager_positions):
    theirs = parameters([(64, 200), (64, 200), (200, 64), (48, 48)], dtype)
    ours = [Parameter(p.detach().cuda()) for p in theirs]
    for params in ours, theirs:
        optimizer = nearone.Muon(params, lr=1.0, weight_decay=1.0, max_grad_norm=10.0)
        train(optimizer, range(3))
        with host_never_waits():
            optimizer.step()
    assert not eager_positions
    assert max(map(distance, on_host(ours), theirs)) < tolerance
