"""Lightning's Trainer, with nearone's optimizer and callback."""

import numpy as np
import pytest
import torch
from integrations.lightning_problem import Module, every_epoch, make_trainer
from integrations.problem import (
    CLIP,
    assert_same_record,
    assert_same_weights,
    loss_of,
    make_loader,
    make_net,
    read_scalars,
)
from lightning.pytorch.callbacks import LearningRateFinder, OnExceptionCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision

import nearone
from nearone.integrations.lightning import MonitorCallback

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*does not have many workers",
    "ignore:GPU available but not used",
    "ignore:Checkpoint directory .* exists and is not empty",
    r"ignore:`isinstance\(treespec, LeafSpec\)` is deprecated",
)
CLIPPED = {"gradient_clip_val": CLIP, "accumulate_grad_batches": 2}


def watch(path, **options):
    return MonitorCallback(path, level="full", window=4, **options)


def test_clipped_accumulated_training_matches_torch(tmp_path):
    ours, theirs = Module(), Module(torch.optim.AdamW)
    make_trainer(tmp_path, watch(tmp_path / "run"), **CLIPPED).fit(ours, make_loader())
    make_trainer(tmp_path, **CLIPPED).fit(theirs, make_loader())
    assert_same_weights(ours, theirs)
    run = nearone.load_run(tmp_path / "run")
    np.testing.assert_allclose(run.steps["gradient_norm"], [CLIP] * 12, rtol=1e-4)
    assert run.windows[0]["layers"]["name"][0] == "net.0.weight"


def test_a_steps_loss_is_the_mean_of_its_batches_in_a_short_last_step_too(tmp_path):
    module = Module()
    trainer = make_trainer(
        tmp_path, watch(tmp_path / "run"), accumulate_grad_batches=5, max_epochs=1
    )
    trainer.fit(module, make_loader())
    means = [np.mean(module.losses[start : start + 5]) for start in (0, 5, 10)]
    np.testing.assert_allclose(nearone.load_run(tmp_path / "run").steps["loss"], means, rtol=1e-6)


def test_resuming_continues_the_record_as_if_unbroken(tmp_path):
    whole, resumed = Module(), Module()
    make_trainer(tmp_path, watch(tmp_path / "whole"), **CLIPPED).fit(whole, make_loader())
    first = make_trainer(tmp_path, watch(tmp_path / "run"), every_epoch(tmp_path), **CLIPPED)
    first.fit(Module(), make_loader())
    second = make_trainer(tmp_path, watch(tmp_path / "run"), every_epoch(tmp_path), **CLIPPED)
    second.fit(resumed, make_loader(), ckpt_path=tmp_path / "epoch=0.ckpt", weights_only=True)
    assert_same_weights(resumed, whole, exactly=True)
    assert_same_record(tmp_path / "run", tmp_path / "whole")
    assert nearone.load_run(tmp_path / "run").superseded[0].steps["step"][0] == 7


def test_a_checkpoint_saved_after_fit_resumes_inside_a_window(tmp_path):
    make_trainer(tmp_path, watch(tmp_path / "whole"), **CLIPPED).fit(Module(), make_loader())
    first = make_trainer(tmp_path, watch(tmp_path / "run"), max_epochs=1, **CLIPPED)
    first.fit(Module(), make_loader())
    first.save_checkpoint(tmp_path / "end.ckpt", weights_only=False)
    second = make_trainer(tmp_path, watch(tmp_path / "run"), **CLIPPED)
    second.fit(Module(), make_loader(), ckpt_path=tmp_path / "end.ckpt")
    assert_same_record(tmp_path / "run", tmp_path / "whole")


def test_a_checkpoint_that_was_only_validated_is_not_resumed(tmp_path):
    class Validated(Module):
        def validation_step(self, batch):
            pass

    first = make_trainer(tmp_path, watch(None), every_epoch(tmp_path), max_epochs=1)
    first.fit(Module(), make_loader())
    callback, module = watch(None), Validated()
    trainer = make_trainer(tmp_path, callback, every_epoch(tmp_path), max_epochs=1)
    trainer.validate(module, make_loader(), ckpt_path=tmp_path / "epoch=0.ckpt", verbose=False)
    trainer.fit(module, make_loader(), make_loader(count=4))
    assert callback.monitor.steps == 12


def test_figures_reach_the_logger_when_and_where_the_modules_own_do(tmp_path):
    logger = TensorBoardLogger(tmp_path, default_hp_metric=False)
    trainer = make_trainer(
        tmp_path, watch(tmp_path / "run"), logger=logger, log_every_n_steps=3, **CLIPPED
    )
    trainer.fit(Module(), make_loader())
    scalars, run = read_scalars(logger.log_dir), nearone.load_run(tmp_path / "run")
    sent = scalars["nearone/update_norm"]
    assert list(sent) == list(scalars["own"]) == [2, 5, 8, 11]
    np.testing.assert_allclose(list(sent.values()), run.steps["update_norm"][2::3], rtol=1e-6)
    assert list(scalars["nearone/window/gradient_measure"]) == [5, 8, 11]


# With OnExceptionCheckpoint, `fit` looks for a checkpoint to resume.
@pytest.mark.filterwarnings("ignore:.*called without a model", "ignore:.*no last checkpoint")
def test_an_exception_finishes_the_record_and_leaves_a_state_to_resume(tmp_path):
    trainer = make_trainer(tmp_path, watch(tmp_path / "run"), OnExceptionCheckpoint(tmp_path))
    with pytest.raises(OSError, match="went away"):
        trainer.fit(Module(fail_at=6), make_loader())
    assert [window["step"] for window in nearone.load_run(tmp_path / "run").windows] == [4, 6]
    nearone.Monitor(trainer.optimizers[0]).close()  # refused, had the first not let go
    saved = torch.load(tmp_path / "on_exception.ckpt", weights_only=True)["callbacks"]
    with nearone.Monitor(trainer.optimizers[0], level="full", window=4) as monitor:
        monitor.load_state_dict(saved[watch(None).state_key])
    assert monitor.steps == 6


def test_a_step_that_the_scaler_skips_has_no_row_and_lends_no_loss(tmp_path):
    def fit(module, *callbacks):
        precision = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=4.0))
        options = {"max_epochs": 1, "gradient_clip_val": CLIP, "plugins": [precision]}
        make_trainer(tmp_path, *callbacks, **options).fit(module, make_loader())
        return module

    ours = fit(Module(overflow_at=3), watch(tmp_path / "run"))
    theirs = fit(Module(torch.optim.AdamW, overflow_at=3))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-3)
    steps = nearone.load_run(tmp_path / "run").steps
    np.testing.assert_allclose(steps["loss"], np.delete(ours.losses, 3), rtol=1e-6)


class TwoOptimizers(Module):
    """The second net takes a step for every two of the first's."""

    def __init__(self):
        super().__init__()
        self.other, self.automatic_optimization = make_net(), False

    def training_step(self, batch, batch_idx):
        losses = {"first": loss_of(self.net, batch), "second": loss_of(self.other, batch)}
        self.manual_backward(sum(losses.values()))
        self.losses.append(losses["second"].item())
        for optimizer in self.optimizers()[: 1 + batch_idx % 2]:
            optimizer.step()
            optimizer.zero_grad()
        return losses

    def configure_optimizers(self):
        return [nearone.AdamW(net.parameters()) for net in (self.net, self.other)]


def test_each_of_several_optimizers_has_its_own_record_loss_figures_and_state(tmp_path):
    def fit(name, checkpoint=None):
        callbacks = [
            watch(tmp_path / name / loss, optimizer=index, loss=loss)
            for index, loss in enumerate(("first", "second"))
        ]
        module, logger = TwoOptimizers(), TensorBoardLogger(tmp_path, name + "-log")
        trainer = make_trainer(
            tmp_path, *callbacks, every_epoch(tmp_path), logger=logger, log_every_n_steps=6
        )
        trainer.fit(module, make_loader(), ckpt_path=checkpoint)
        return module, read_scalars(logger.log_dir)

    module, scalars = fit("whole")
    assert scalars["nearone/0/update_norm"] != scalars["nearone/1/update_norm"]
    second = nearone.load_run(tmp_path / "whole/second").steps["loss"]
    np.testing.assert_allclose(second, np.reshape(module.losses, (-1, 2)).mean(1), rtol=1e-6)
    fit("run")
    fit("run", tmp_path / "epoch=0-v1.ckpt")
    for loss in ("first", "second"):
        assert_same_record(tmp_path / "run" / loss, tmp_path / "whole" / loss)


@pytest.mark.parametrize("index", [None, 2, "0"])
def test_several_optimizers_need_a_valid_choice(tmp_path, index):
    with pytest.raises(ValueError, match=r"gave 2\. Say which one"):
        make_trainer(tmp_path, watch(None, optimizer=index)).fit(TwoOptimizers(), make_loader())


def test_torchs_optimizer_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"Use nearone\.AdamW"):
        make_trainer(tmp_path, watch(None)).fit(Module(torch.optim.AdamW), make_loader())


def test_there_is_no_monitor_before_training():
    with pytest.raises(AttributeError, match="until training starts"):
        watch(None).monitor.figures()


class FinderInMidRun(LearningRateFinder):
    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, module)


@pytest.mark.filterwarnings("ignore:.*lr_scheduler.step", "ignore:You're resuming from")
def test_steps_of_a_rate_finder_are_superseded(tmp_path):
    finder = FinderInMidRun(num_training_steps=8, update_attr=False, early_stop_threshold=None)
    trainer = make_trainer(tmp_path, watch(tmp_path / "run"), finder, max_epochs=3)
    trainer.fit(Module(), make_loader())
    run = nearone.load_run(tmp_path / "run")
    assert [part.steps["step"].tolist() for part in run.superseded] == [list(range(13, 21))]
    assert run.steps["step"].tolist() == list(range(1, trainer.global_step + 1))
    assert run.windows[-1]["run"]["steps"] == trainer.global_step > 12
    assert np.isfinite(run.steps["loss"]).all()


class Validated(Module):
    def validation_step(self, batch, batch_idx):
        self.log("val_loss", loss_of(self.net, batch), batch_size=1)


@pytest.mark.filterwarnings("ignore:nearone. the run has broken")
@pytest.mark.parametrize("cls", [nearone.AdamW, torch.optim.AdamW])
def test_validation_the_unclipped_norm_and_the_verdict(tmp_path, cls):
    logger, callback = TensorBoardLogger(tmp_path), MonitorCallback(tmp_path / "run")
    options = {"logger": logger, "log_every_n_steps": 1, "gradient_clip_val": CLIP}
    trainer = make_trainer(tmp_path, callback, max_epochs=1, val_check_interval=4, **options)
    trainer.fit(Validated(cls, overflow_at=9), make_loader(), make_loader(count=8))
    run, scalars = nearone.load_run(tmp_path / "run"), read_scalars(logger.log_dir)
    assert run.logged == ["loss", "unclipped_gradient_norm", "val_loss"]
    assert run.steps["val_loss"][[3, 7]] == pytest.approx([scalars["val_loss"][x] for x in (3, 7)])
    loss_of(net := make_net(), next(iter(make_loader()))).backward()
    norm = torch.nn.utils.clip_grad_norm_(net.parameters(), CLIP).item()
    assert run.steps["unclipped_gradient_norm"][0] == pytest.approx(norm)
    assert list(scalars["nearone/verdict"].values()) == [0] * 9 + [2] * 3
