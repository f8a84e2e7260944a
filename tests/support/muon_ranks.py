"""`Muon.for_model` alone and under each distributed engine. The ranks of `engines.py` run it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import parallel

import nearone

ENGINES = ("ddp", "zero", "fsdp", "tensor")


def new_model(dtype):
    """Two layers share a batch, and three rows do not split evenly."""
    torch.manual_seed(0)
    sizes = (6, 6), (6, 6), (6, 3), (3, 1)
    return nn.Sequential(*(x for size in sizes for x in (nn.Linear(*size), nn.Tanh()))).to(dtype)


def distributed(model, engine):
    if engine == "fsdp":
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    if engine == "tensor":
        plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
        return parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    return nn.parallel.DistributedDataParallel(model)


def new_optimizer(model, engine):
    optimizer = nearone.Muon.for_model(model, 0.05, max_grad_norm=0.5)
    if engine != "zero":
        return optimizer
    groups = [{k: x[k] for k in x.keys() - {"param_names"}} for x in optimizer.param_groups]
    return ZeroRedundancyOptimizer(groups, type(optimizer), **optimizer.defaults)


def trained(engine=None, dtype=torch.float64):
    model = distributed(new_model(dtype), engine) if engine else new_model(dtype)
    optimizer = new_optimizer(model, engine)
    for step in range(5):
        batch = torch.randn(8, 7, generator=torch.Generator().manual_seed(step)).to(dtype)
        if engine not in (None, "tensor"):
            batch = batch.chunk(2)[dist.get_rank()]
        optimizer.zero_grad()
        nn.functional.mse_loss(model(batch[:, :6]), batch[:, 6:]).backward()
        if engine and step == 2 and dist.get_rank() == 1:
            getattr(optimizer, "optim", optimizer).engine.drop_plan()  # it replans alone
        optimizer.step()
        if engine == "fsdp" and step == 3:
            optimizer = reloaded(model, optimizer)
    return [getattr(p, "full_tensor", p.clone)().detach() for p in model.parameters()]


def reloaded(model, optimizer):
    saved, new = state_dict.get_optimizer_state_dict(model, optimizer), new_optimizer(model, "fsdp")
    new.zero_grad()
    state_dict.set_optimizer_state_dict(model, new, saved)
    return new


def on_two_ranks():
    results = {engine: trained(engine) for engine in ENGINES}
    results |= {(engine, 32): trained(engine, torch.float32) for engine in ("ddp", "fsdp")}
    results["bfloat16"] = trained("ddp", torch.bfloat16)
    flattened = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    with pytest.raises(ValueError, match="fully_shard"):
        nearone.Muon.for_model(flattened)
    return results
