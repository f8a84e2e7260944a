"""Every example runs as it stands, and leaves the record that it promises."""

import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import nearone

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_example(name):
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def steps_that_learned(path):
    steps = nearone.load_run(path).steps
    assert list(steps["step"]) == list(range(1, 201))
    assert steps["loss"][-20:].mean() < steps["loss"][:20].mean() / 4
    return steps


def test_plain_loop():
    run_example("plain_loop.py")
    steps_that_learned("runs/plain")
    [events] = Path("runs/tensorboard").iterdir()
    assert b"nearone/gradient_norm" in events.read_bytes()


@pytest.mark.filterwarnings(
    "ignore:.*does not have many workers",
    r"ignore:`isinstance\(treespec, LeafSpec\)` is deprecated",
    "ignore:The dirpath has changed from",
)
def test_lightning():
    run_example("lightning_fit.py")
    steps_that_learned("runs/lightning")
    assert "nearone/gradient_norm" in Path("runs/lightning_logs/version_1/metrics.csv").read_text()


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface")
def test_torchrun_takes_the_steps_of_the_plain_loop(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*torchrun, *loopback, EXAMPLES / "torchrun_ddp.py"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TMPDIR": str(tmp_path)},
        check=True,
    )
    run_example("plain_loop.py")
    ddp, plain = (steps_that_learned(f"runs/{name}") for name in ("ddp", "plain"))
    np.testing.assert_allclose(ddp["gradient_norm"], plain["gradient_norm"], rtol=1e-3)


def test_fine_tuning_distilgpt2_gives_the_losses_of_torchs_adamw(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "models"))
    make_trainer = run_example("finetune_distilgpt2.py")["make_trainer"]
    ours = nearone.load_run("runs/distilgpt2").steps["loss"]
    trainer = make_trainer(torch.optim.AdamW)
    trainer.train()
    theirs = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)
    assert ours[2] < ours[0] - 0.5  # the same sentence, an epoch later
