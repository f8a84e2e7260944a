"""A compiled training step, with the optimizer's step inside it."""

from contextlib import nullcontext

import pytest
import torch
from integrations.problem import (
    SETTINGS,
    assert_same_record,
    assert_same_weights,
    loss_of,
    make_loader,
    make_net,
)
from torch._dynamo.testing import CompileCounterWithBackend

import nearone

pytestmark = pytest.mark.filterwarnings(
    # Dynamo looks at `.grad` of whatever crosses a graph break, here the loss.
    "ignore:The .grad attribute of a Tensor that is not a leaf",
)
WARM_UP = 2


@pytest.fixture(autouse=True)
def fresh_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    yield
    torch.compiler.reset()


def train(wrap, path, lr, *, log_inside):
    net = make_net()
    optimizer = nearone.AdamW(net.parameters(), **SETTINGS | {"lr": lr})
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=12)

    @wrap
    def step(batch):
        optimizer.zero_grad()
        loss = loss_of(net, batch)
        loss.backward()
        optimizer.step()
        if log_inside:
            monitor.log(epoch=0)  # unlike a CPU tensor, this breaks no graph by itself
            monitor.log(loss=loss)

    monitor = nearone.Monitor(optimizer, path, level="full", window=4) if path else nullcontext()
    with monitor:
        for index, batch in enumerate(make_loader()):
            with torch.compiler.set_stance("default" if index < WARM_UP else "fail_on_recompile"):
                step(batch)
            scheduler.step()  # moves β1 as well as the rate
    return net


@pytest.mark.parametrize("make_lr", [float, torch.tensor], ids=["float", "tensor"])
@pytest.mark.parametrize("monitored", ["off", "on", "logging inside"])
def test_it_gives_the_eager_result_and_a_scheduler_recompiles_nothing(tmp_path, monitored, make_lr):
    backend = CompileCounterWithBackend("aot_eager")
    wraps = {"compiled": torch.compile(backend=backend), "eager": lambda step: step}
    nets = [
        train(
            wrap,
            None if monitored == "off" else tmp_path / name,
            make_lr(0.02),
            log_inside=monitored == "logging inside",
        )
        for name, wrap in wraps.items()
    ]
    assert backend.op_count >= 4  # the forward pass was compiled
    assert_same_weights(*nets)
    if monitored != "off":
        assert_same_record(tmp_path / "compiled", tmp_path / "eager", rtol=1e-5)
