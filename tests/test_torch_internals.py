"""Each private API of torch's does what nearone assumes, and can be done without."""

import ast
import ctypes
import importlib.util
import re
from pathlib import Path

import pytest
import torch
from support.processes import run_script
from torch.optim import optimizer as optimizer_module

import nearone
from nearone import torch_internals
from nearone.kernels.torch_ops import operations


def without(monkeypatch, owner, name):
    """A new copy of the module, imported into a torch that lacks this name."""
    monkeypatch.delattr(owner, name)
    spec = importlib.util.spec_from_file_location("copy", torch_internals.__file__)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    monkeypatch.undo()
    return module


def test_no_other_module_uses_a_private_name_of_torchs():
    found = []
    for path in Path(nearone.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            is_use = isinstance(node, ast.Attribute | ast.Import | ast.ImportFrom)
            if is_use and re.search(r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]", ast.unparse(node)):
                found.append(path.name)
    assert set(found) == {"torch_internals.py"}


def test_dispatch_keys_lie_where_native_code_reads_them():
    sparse = torch.ones(2).to_sparse()
    place = torch_internals.impl_address(sparse) + torch_internals.dispatch_keys_offset()
    assert ctypes.c_int64.from_address(place).value == torch_internals.dispatch_keys(sparse)


def test_storage_is_real_only_for_ordinary_tensors(monkeypatch):
    assert torch_internals.has_real_storage(torch.ones(2))
    assert not torch_internals.has_real_storage(torch._efficientzerotensor(2))
    seen = []
    torch.func.vmap(lambda x: seen.append(torch_internals.has_real_storage(x)) or x)(torch.ones(2))
    assert seen == [False]
    assert not without(monkeypatch, torch._C, "_has_storage").has_real_storage(torch.ones(2))


@pytest.mark.parametrize("missing", [False, True])
def test_versions_are_incremented(monkeypatch, missing):
    module = without(monkeypatch, torch._C, "_increment_version") if missing else torch_internals
    module.increment_versions([tensor := torch.ones(2)])
    assert module.version(tensor) == 1


def test_node_count_follows_autograd(monkeypatch):
    before = torch_internals.autograd_node_count()
    torch.ones(2, requires_grad=True).mul(2).sum()
    assert torch_internals.autograd_node_count() == before + 2
    assert without(monkeypatch, torch._C._autograd, "_get_sequence_nr").autograd_node_count() == 0


def test_bfloat16_products_need_the_cpus_own_instructions(monkeypatch):
    module = without(monkeypatch, torch.cpu, "_is_avx512_bf16_supported")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX512")
    assert not module.cpu_has_bfloat16_products()


def test_batch_norms_are_known(monkeypatch):
    for module in torch_internals, without(monkeypatch, torch.nn.modules.batchnorm, "_BatchNorm"):
        assert isinstance(torch.nn.BatchNorm2d(1), module.BATCH_NORMS)
        assert not isinstance(torch.nn.InstanceNorm2d(1), module.BATCH_NORMS)


def test_step_wrapper_is_used_unless_it_is_known_to_be_idle(monkeypatch):
    optimizer = nearone.SGD([torch.ones(1)])
    assert not torch_internals.needs_step_wrapper(optimizer)
    assert torch_internals.needs_step_wrapper(object())
    module = without(monkeypatch, optimizer_module, "_global_optimizer_pre_hooks")
    assert module.needs_step_wrapper(optimizer)
    monkeypatch.delattr(torch.autograd.profiler, "_is_profiler_enabled")
    assert torch_internals.needs_step_wrapper(optimizer)


@pytest.mark.parametrize("name", [None, "_disable_dynamo", "get_eval_frame_callback"])
def test_untraced_method_stays_out_of_a_compiled_graph(monkeypatch, name):
    importlib.import_module("torch._dynamo")
    owner = torch if name == "_disable_dynamo" else torch._C._dynamo.eval_frame
    module = without(monkeypatch, owner, name) if name else torch_internals
    method = module.untraced(lambda x: x + torch.compiler.is_compiling())
    try:
        assert torch.compile(lambda x: method(x * 2), backend="eager")(torch.ones(())) == 2
    finally:
        torch.compiler.reset()


def test_missing_foreach_operation_is_taken_tensor_by_tensor(monkeypatch):
    monkeypatch.setattr(operations, "foreach", lambda _: torch_internals.foreach("unheard_of"))
    assert operations.call("add", [torch.ones(()), torch.zeros(())], 2.0) == [3, 2]


def test_forked_child_keeps_to_one_thread_if_openmp_cannot_be_paused():
    script = """
        from nearone import torch_internals
        torch_internals.release_threads = lambda: False
        params = [torch.zeros(32, 32) for _ in range(30)]
        for p in params:
            p.grad = torch.ones(32, 32)
        (optimizer := nearone.SGD(params, lr=1)).step()
        if not (child := os.fork()):
            optimizer.step()
            os._exit(int(params[-1][0, 0] != -2))
        assert os.waitpid(child, 0)[1] == 0
    """
    run_script(script, timeout=40, OMP_NUM_THREADS="2")


def test_dynamo_is_imported_only_by_a_program_that_compiles(tmp_path):
    script = """
        model = torch.nn.Linear(3, 1)
        optimizer = nearone.AdamW(model.parameters(), max_grad_norm=1.0)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

        def iteration():
            optimizer.zero_grad(set_to_none=False)
            model(torch.ones(3)).backward()
            optimizer.step()

        with nearone.Monitor(optimizer, sys.argv[1]) as monitor:
            iteration()
            scheduler.step()
            optimizer.load_state_dict(optimizer.state_dict())
            assert "torch._dynamo" not in sys.modules
            torch.compile(iteration, backend="eager")()
        assert monitor.steps == optimizer.state[model.bias]["step"] == 2
    """
    run_script(script, tmp_path)
