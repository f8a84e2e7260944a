"""The shared regression under Lightning."""

import lightning
import torch
from integrations.problem import SETTINGS, loss_of, make_net
from lightning.pytorch.callbacks import Checkpoint, ModelCheckpoint

import nearone


class Module(lightning.LightningModule):
    def __init__(self, optimizer_class=nearone.AdamW, *, overflow_at=None, fail_at=None):
        super().__init__()
        self.net, self.optimizer_class = make_net(), optimizer_class
        self.overflow_at, self.fail_at = overflow_at, fail_at
        self.losses = []

    def training_step(self, batch, batch_idx):
        if batch_idx == self.fail_at:
            raise OSError("the disk went away")
        loss = loss_of(self.net, batch)
        self.losses.append(loss.item())
        self.log("own", loss, batch_size=1)
        return loss * torch.inf if batch_idx == self.overflow_at else loss

    def configure_optimizers(self):
        optimizer = self.optimizer_class(self.parameters(), **SETTINGS)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def make_trainer(folder, *callbacks, **options):
    defaults = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "logger": False,
        "enable_checkpointing": any(isinstance(c, Checkpoint) for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return lightning.Trainer(
        default_root_dir=folder, callbacks=list(callbacks), **defaults | options
    )


def every_epoch(folder):
    return ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
