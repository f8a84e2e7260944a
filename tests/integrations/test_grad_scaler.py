"""A step that GradScaler skips leaves no trace."""

import pytest
import torch
from integrations.problem import (
    CLIP,
    SETTINGS,
    assert_same_record,
    assert_same_weights,
    loss_of,
    make_loader,
    make_net,
)

import nearone


def train(path, batches, scaler, keywords):
    net = make_net()
    optimizer = nearone.AdamW(net.parameters(), **SETTINGS, **keywords)
    with nearone.Monitor(optimizer, path, level="full", window=4) as monitor:
        for batch in batches:
            optimizer.zero_grad()
            scaler.scale(loss_of(net, batch)).backward()
            scaler.step(optimizer)
            scaler.update()
    return net, optimizer, monitor


@pytest.mark.parametrize("skipped", [0, 4])
@pytest.mark.parametrize(
    "keywords",
    [{}, {"max_grad_norm": CLIP, "lr_power": 0.25, "beta2_power": 0.5, "monotone": True}],
    ids=["plain", "clipped and scheduled"],
)
def test_a_skipped_step_moves_no_weight_schedule_or_measure(tmp_path, keywords, skipped):
    batches = list(make_loader())
    overflowing = batches[0] | {"labels": batches[0]["labels"] * torch.inf}
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    net, optimizer, monitor = train(
        tmp_path / "scaled", [*batches[:skipped], overflowing, *batches[skipped:]], scaler, keywords
    )
    plain_net, plain_optimizer, plain_monitor = train(
        tmp_path / "plain", batches, torch.amp.GradScaler("cpu", enabled=False), keywords
    )
    assert scaler.get_scale() == 512
    assert_same_weights(net, plain_net, exactly=True)  # a power of two scales without rounding
    states = (each.state_dict()["state"] for each in (optimizer, plain_optimizer))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert_same_record(tmp_path / "scaled", tmp_path / "plain")
    assert monitor.measure("momentum") == pytest.approx(plain_monitor.measure("momentum"))
    assert monitor.first_non_finite is None


@pytest.mark.parametrize("resumed", [False, True])
@pytest.mark.parametrize("skipper", ["scaler", "clipping"])
@pytest.mark.filterwarnings("ignore:.*skipped")
def test_a_skipped_steps_loss_replaces_none_and_other_values_are_kept(tmp_path, skipper, resumed):
    weights = torch.ones(3, requires_grad=True)
    optimizer = nearone.AdamW([weights], max_grad_norm=CLIP)
    scaler = torch.amp.GradScaler("cpu", enabled=skipper == "scaler")
    with nearone.Monitor(optimizer, tmp_path) as monitor:
        for loss in (1.0, torch.inf, torch.nan, 2.0):
            scaler.scale((weights * loss).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            monitor.log(loss=loss)
            if loss == 1 and resumed:
                monitor.load_state_dict(monitor.state_dict())
            if loss == torch.inf:
                monitor.log(validation=0.5)
        monitor.log(loss=3.0)
    steps = nearone.load_run(tmp_path).steps
    assert steps["loss"].tolist() == [1, 3]
    assert resumed or steps["validation"][0] == 0.5
