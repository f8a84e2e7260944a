"""accelerate needs no callback: a monitor takes its wrapper, and registers for its checkpoints."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from accelerate import Accelerator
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


class Training:
    def __init__(self, optimizer_class=nearone.AdamW, path=None, scaler=None):
        self.accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        self.accelerator.scaler = scaler  # it makes one itself only on a GPU
        net = make_net()
        optimizer = optimizer_class(net.parameters(), **SETTINGS)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        self.net, self.optimizer, self.scheduler, self.loader = self.accelerator.prepare(
            net, optimizer, scheduler, make_loader()
        )
        self.monitor = nullcontext()
        if path:
            self.monitor = nearone.Monitor(self.optimizer, path, level="full", window=4)
            self.accelerator.register_for_checkpointing(self.monitor)

    def epoch(self, *, clip=True, overflow_at=None):
        for index, batch in enumerate(self.loader):
            with self.accelerator.accumulate(self.net):
                loss = loss_of(self.net, batch)
                self.accelerator.backward(loss * torch.inf if index == overflow_at else loss)
                if clip and self.accelerator.sync_gradients:
                    self.accelerator.clip_grad_norm_(self.net.parameters(), CLIP)
                self.optimizer.step()
                self.scheduler.step()
                self.optimizer.zero_grad()


def test_training_matches_torch_and_resumes_as_if_unbroken(tmp_path):
    whole, theirs = Training(path=tmp_path / "whole"), Training(torch.optim.AdamW)
    for training in (whole, theirs):
        with training.monitor:
            training.epoch()
            training.epoch()
    assert_same_weights(whole.net, theirs.net)

    first = Training(path=tmp_path / "run")
    with first.monitor:
        first.epoch()
        first.accelerator.save_state(tmp_path / "checkpoint")
    resumed = Training(path=tmp_path / "run")
    with resumed.monitor:
        resumed.accelerator.load_state(tmp_path / "checkpoint")
        resumed.epoch()
    assert_same_weights(resumed.net, whole.net, exactly=True)
    assert_same_record(tmp_path / "run", tmp_path / "whole")
    assert resumed.monitor.steps == 12


def test_it_sees_a_skipped_step_and_holds_the_scheduler_back(tmp_path):
    training = Training(path=tmp_path / "run", scaler=torch.amp.GradScaler("cpu"))
    with training.monitor:
        training.epoch(clip=False, overflow_at=4)
    rates = nearone.load_run(tmp_path / "run").steps["lr/0"]
    assert rates == pytest.approx(SETTINGS["lr"] * 0.9 ** np.arange(5))
