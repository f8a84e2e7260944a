"""Lightning with the monitor: train two epochs, then resume from the checkpoint for two more.

python examples/lightning_fit.py
nearone report runs/lightning
"""

import lightning
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import nearone
from nearone.integrations.lightning import MonitorCallback


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch):
        x, y = batch
        return nn.functional.mse_loss(self.net(x), y)

    def configure_optimizers(self):
        return nearone.AdamW(self.parameters(), lr=1e-2)


torch.manual_seed(0)
x = torch.randn(3200, 8)
loader = DataLoader(TensorDataset(x, x[:, :1] * x[:, 1:2]), batch_size=64)

checkpoint = None
for epochs in (2, 4):
    trainer = lightning.Trainer(
        max_epochs=epochs,
        devices=1,
        gradient_clip_val=1.0,
        logger=CSVLogger("runs"),
        callbacks=[MonitorCallback("runs/lightning", window=50)],
    )
    trainer.fit(Regression(), loader, ckpt_path=checkpoint)
    checkpoint = trainer.checkpoint_callback.best_model_path
