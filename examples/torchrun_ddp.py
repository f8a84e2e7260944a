"""DistributedDataParallel on two CPU processes. Every rank has a monitor; the first one writes.

torchrun --nproc-per-node 2 examples/torchrun_ddp.py
nearone report runs/ddp
"""

import torch
from torch import distributed, nn

import nearone

distributed.init_process_group("gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
replica = nn.parallel.DistributedDataParallel(model)
optimizer = nearone.AdamW(model.parameters(), lr=1e-2)

with nearone.Monitor(optimizer, "runs/ddp", model=model, window=50) as monitor:
    for step in range(1, 201):
        x = torch.randn(64, 8).chunk(ranks)[rank]
        loss = nn.functional.mse_loss(replica(x), x[:, :1] * x[:, 1:2])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        monitor.log(loss=loss)
        if step % 50 == 0:
            print(f"rank {rank}, step {step}: loss {loss.item():.4f}")

distributed.destroy_process_group()
