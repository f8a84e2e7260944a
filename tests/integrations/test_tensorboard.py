"""The figures of a plain loop in TensorBoard."""

import pytest
from integrations.problem import loss_of, make_loader, make_net, read_scalars

import nearone
from nearone.integrations.tensorboard import SummaryWriter, write_figures


def test_figures_appear_at_their_own_step_and_only_once_known(tmp_path):
    net = make_net()
    optimizer = nearone.AdamW(net.parameters())
    with (
        nearone.Monitor(optimizer, tmp_path / "run", window=10) as monitor,
        SummaryWriter(tmp_path / "board") as writer,
    ):
        write_figures(writer, monitor)
        for batch in make_loader():
            loss_of(net, batch).backward()
            optimizer.step()
            write_figures(writer, monitor, "adam")
    scalars, run = read_scalars(tmp_path / "board"), nearone.load_run(tmp_path / "run")
    recorded = dict(zip(run.steps["step"], run.steps["gradient_norm"], strict=True))
    assert scalars["adam/gradient_norm"] == pytest.approx(recorded)
    measure = dict.fromkeys([10, 11, 12], run.windows[0]["gradient_measure"])
    assert scalars["adam/window/gradient_measure"] == pytest.approx(measure)
    assert all(tag.startswith("adam/") for tag in scalars)
    assert "adam/step" not in scalars
