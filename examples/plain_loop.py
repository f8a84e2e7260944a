"""A plain loop with the monitor, and its figures in TensorBoard.

python examples/plain_loop.py
nearone report runs/plain
tensorboard --logdir runs/tensorboard
"""

import torch
from torch import nn

import nearone
from nearone.integrations.tensorboard import SummaryWriter, write_figures

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
optimizer = nearone.AdamW(model.parameters(), lr=1e-2)

with (
    nearone.Monitor(optimizer, "runs/plain", model=model, window=50) as monitor,
    SummaryWriter("runs/tensorboard") as writer,
):
    for step in range(1, 201):
        x = torch.randn(64, 8)
        loss = nn.functional.mse_loss(model(x), x[:, :1] * x[:, 1:2])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        monitor.log(loss=loss)
        if step % 50 == 0:
            write_figures(writer, monitor)
            print(f"step {step}: loss {loss.item():.4f}")
