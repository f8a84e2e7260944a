"""A compiled back end that cannot be used gives one warning, and a whole and right step."""

import subprocess
import warnings

import numpy as np
import pytest
import torch
from support.pairs import Pair, assert_near, parameters, set_gradients, train
from support.processes import run_script
from support.variants import VARIANTS
from torch.utils._python_dispatch import TorchDispatchMode

import nearone
from nearone import torch_internals
from nearone.engine import validator
from nearone.kernels.cpu import batch as cpu
from nearone.kernels.gpu import batch as gpu
from nearone.kernels.gpu import self_check

BY_NAME = {variant.name: variant for variant in VARIANTS}
on_triton = pytest.mark.parametrize("backend", ["triton"], indirect=True)
on_torch = pytest.mark.parametrize("backend", ["eager"], indirect=True)
# The first step of SGD with dampening differs from the others, so it must not be tried twice.
some_variants = pytest.mark.parametrize("name", ["adamw", "sgd-momentum"])


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def assert_one_warning(run, message):
    with pytest.warns(RuntimeWarning, match=f"slower torch operations.*{message}") as caught:  # noqa: PT031
        warnings.simplefilter("always")
        run()
    assert len(caught) == 1


@some_variants
@pytest.mark.parametrize("differentiable", [False, True])
def test_unknown_layout_of_torchs_tensors(name, differentiable, monkeypatch):
    monkeypatch.setattr(torch_internals, "dispatch_keys_offset", failing(RuntimeError("layout")))
    monkeypatch.setattr(validator, "_compiled", validator._compiled.__wrapped__)
    ours, theirs = ([p.detach() for p in parameters()] for _ in range(2))
    optimizers = [BY_NAME[name].build(ours, differentiable=differentiable) for _ in range(2)]
    assert_one_warning(lambda: [train(each, range(3)) for each in optimizers], "layout")
    for _ in optimizers:
        train(BY_NAME[name].reference(theirs), range(3))
    assert_near(ours, theirs)


@some_variants
def test_cpu_kernel_that_does_not_compile(name, monkeypatch):
    monkeypatch.setattr(cpu, "compile_program", failing(RuntimeError("Symbols not found")))
    assert_one_warning(Pair(BY_NAME[name]).run, "Symbols not found")


@on_triton
@some_variants
@pytest.mark.parametrize(
    "error",
    [AssertionError("libcuda.so cannot found"), subprocess.CalledProcessError(1, "ptxas")],
    ids=["no libcuda", "ptxas"],
)
def test_gpu_kernel_that_does_not_compile(backend, name, error, monkeypatch):
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", failing(error))
    assert_one_warning(Pair(BY_NAME[name]).run, type(error).__name__)


@on_triton
@pytest.mark.parametrize("spoiled", ["weights", "counter", "total"])
def test_gpu_kernel_that_is_wrong_never_gets_the_users_tensors(backend, spoiled, monkeypatch):
    monkeypatch.setattr(self_check, "_passed", set())
    combine = gpu.GpuBatch.combine

    def spoil(batch):
        results, addresses = combine(batch), batch._tasks.addresses
        if spoiled == "total":
            return results * 1.1
        kind, address = (
            (np.ctypeslib.ctypes.c_float, addresses[1] + 4 * (batch.kernels.tile + 4))
            if spoiled == "weights"
            else (np.ctypeslib.ctypes.c_double, addresses[-1])
        )
        kind.from_address(int(address)).value += 0.01
        return results

    monkeypatch.setattr(gpu.GpuBatch, "combine", spoil)
    pair = Pair(BY_NAME["adamw"])
    with nearone.Monitor(pair.ours):
        assert_one_warning(pair.run, "differ from torch's")


@on_triton
@pytest.mark.parametrize("kernel", ["prepare", "apply", "combine"])
@pytest.mark.parametrize("failing_launch", [0, 1])
def test_launch_that_fails_in_mid_run(backend, kernel, failing_launch, monkeypatch):
    """With two dtypes and clipping, there are launches before and after the one that fails."""
    params, twins = (parameters() + parameters(dtype=torch.float64) for _ in range(2))
    ours, theirs = nearone.AdamW(params, max_grad_norm=1.0), torch.optim.AdamW(twins)
    train(ours, range(2))
    launch, seen = gpu.GpuBatch._launch, []

    def flaky(batch, name, blocks):
        seen.append(name)
        if name == kernel and seen.count(name) > failing_launch + 2 * (name == "apply"):
            raise gpu.KernelError("gpu", "the launch failed")
        launch(batch, name, blocks)

    monkeypatch.setattr(gpu.GpuBatch, "_launch", flaky)
    assert_one_warning(lambda: train(ours, range(2, 5)), "launch failed")
    for seed in range(5):
        set_gradients(twins, seed)
        torch.nn.utils.clip_grad_norm_(twins, 1.0)
        theirs.step()
    torch.testing.assert_close(params, twins, rtol=1e-6, atol=1e-6)
    assert {state["step"].item() for state in ours.state.values()} == {5}


def test_triton_debug_compiles_no_overflow_assertion(tmp_path):
    pytest.importorskip("triton")
    script = """
        import triton
        from triton.backends.compiler import GPUTarget
        from gpu.compile_for_gpus import ARGUMENTS, OPTIONS, kernels_of
        source = triton.compiler.ASTSource(kernels_of("sgd", "bfloat16", None)[-1], ARGUMENTS)
        options = OPTIONS | {"debug": True}
        built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
        assert "assertfail" not in built.asm["ptx"]
    """
    run_script(script, TRITON_INTERPRET="0", TRITON_DEBUG="1", TRITON_CACHE_DIR=str(tmp_path))


class Counted(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.count += 1
        return function(*arguments, **keywords or {})


@on_torch
@pytest.mark.parametrize(("dtype", "most"), [(torch.float32, 1), (torch.bfloat16, 6)], ids=str)
def test_torch_operations_take_many_tensors_at_once(backend, dtype, most):
    counts = []
    for cls, options in (nearone.Adam, {}), (torch.optim.Adam, {"foreach": True}):
        train(optimizer := cls(parameters([(8, 8)] * 100, dtype), **options), range(2))
        with Counted() as counted:
            optimizer.step()
        counts.append(counted.count)
    assert counts[0] <= most * counts[1]
