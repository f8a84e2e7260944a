"""The shared regression under Hugging Face's Trainer."""

from integrations.problem import CLIP, SETTINGS, loss_of, make_net, make_samples
from torch import nn
from transformers import Trainer, TrainingArguments

import nearone
from nearone.integrations.transformers import MonitorCallback


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = make_net()

    def forward(self, x, labels):
        return {"loss": loss_of(self.net, {"x": x, "labels": labels})}


def make_trainer(folder, optimizer_class=nearone.AdamW, keywords=None, **options):
    """Two epochs of six steps, each of two batches."""
    defaults = {
        "use_cpu": True,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "weight_decay": SETTINGS["weight_decay"],
        "max_grad_norm": CLIP,
        "logging_steps": 1,
        "save_steps": 5,
        "disable_tqdm": True,
    }
    return Trainer(
        model=Model(),
        args=TrainingArguments(str(folder), **defaults | options),
        train_dataset=make_samples(),
        eval_dataset=make_samples(8),
        optimizer_cls_and_kwargs=(optimizer_class, {"lr": SETTINGS["lr"], **(keywords or {})}),
    )


def watch(trainer, path, window=4):
    callback = MonitorCallback(trainer, path, level="full", window=window)
    trainer.add_callback(callback)
    return callback
