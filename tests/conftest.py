import os

import numpy as np
import pytest
import torch
from support.variants import VARIANTS

from nearone.engine import engine, tasks
from nearone.engine.routes import Routes
from nearone.kernels.gpu import batch as gpu

# Triton reads this when it is imported, so a process either interprets or compiles.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")


@pytest.fixture(params=VARIANTS, ids=lambda variant: variant.name)
def variant(request):
    return request.param


@pytest.fixture(params=[v for v in VARIANTS if v.has_twin], ids=lambda variant: variant.name)
def drop_in(request):
    """The variants that torch has too."""
    return request.param


@pytest.fixture(params=[v for v in VARIANTS if v.has_moments], ids=lambda variant: variant.name)
def packable(request):
    return request.param


@pytest.fixture(params=["fused", "eager", "triton"])
def backend(request, monkeypatch):
    """The last is the GPU back end, run on CPU tensors by Triton's interpreter."""
    if request.param == "eager":
        monkeypatch.setattr(tasks, "kernel_takes", lambda _: False)
    if request.param == "triton":
        pytest.importorskip("triton")
        if os.environ["TRITON_INTERPRET"] != "1":
            pytest.skip("set TRITON_INTERPRET=1 to interpret")
        monkeypatch.setattr(gpu, "is_triton_device", lambda _: True)
    with np.errstate(all="ignore" if request.param == "triton" else None):
        yield request.param


@pytest.fixture(autouse=True)
def _kernels_start_working(monkeypatch):
    """A back end that fails is given up for the whole process."""
    monkeypatch.setattr(engine, "usable_back_ends", {"cpu", "gpu"})


@pytest.fixture
def eager_positions(monkeypatch):
    """The positions of the parameters that have been stepped by torch operations."""
    positions, run = set(), Routes._run_in_torch

    def recording(self, tasks, objects):
        positions.update(task.info.position for task in tasks)
        return run(self, tasks, objects)

    monkeypatch.setattr(Routes, "_run_in_torch", recording)
    return positions


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def pytest_addoption(parser):
    parser.addoption(
        "--interpret-all",
        action="store_true",
        help="run every variant, and not only AdamW, through all of the contract on Triton",
    )


def pytest_collection_modifyitems(config, items):
    """Triton's interpreter takes about a minute a variant, so the others get the `core` tests."""

    def is_kept(item):
        case = getattr(getattr(item, "callspec", None), "params", {})
        variant = case.get("variant") or case.get("drop_in") or case.get("packable")
        if case.get("backend") != "triton" or not variant or variant.name == "adamw":
            return True
        return config.getoption("--interpret-all") or item.get_closest_marker("core")

    items[:] = filter(is_kept, items)
