import pytest
import torch
from support.variants import VARIANTS

from nearone.kernels import eager
from nearone.optim import plan


@pytest.fixture(params=VARIANTS, ids=lambda variant: variant.name)
def variant(request):
    return request.param


@pytest.fixture(params=[v for v in VARIANTS if v.has_twin], ids=lambda variant: variant.name)
def drop_in(request):
    """The variants that torch has too."""
    return request.param


@pytest.fixture(params=["fused", "eager"])
def backend(request, monkeypatch):
    if request.param == "eager":
        monkeypatch.setattr(plan, "can_fuse", lambda *_: False)
    return request.param


@pytest.fixture
def eager_positions(monkeypatch):
    """The positions of the parameters that the eager back end has been given."""
    positions, run = set(), eager.run

    def recording(task, *args, **kwargs):
        positions.add(task.position)
        return run(task, *args, **kwargs)

    monkeypatch.setattr(eager, "run", recording)
    return positions


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
