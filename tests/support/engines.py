"""The same training under each of PyTorch's distributed engines. Run as one script a rank."""

import copy
import sys
import time
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import nearone
from nearone.kernels.torch_ops import run as torch_ops

STEPS, SAVED_AT, WINDOW = 11, 6, 4
SETTINGS = {"lr": 0.05, "max_grad_norm": 0.5, **nearone.theorem_settings("3.5")}


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


class Training:
    """The last layer has one row, so one rank's shard of it is empty."""

    def __init__(self, engine, path=None, dtype=torch.float64):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3), nn.Tanh(), nn.Linear(3, 1)
        )
        self.model = self.wrapped = model.to(dtype)
        self.start = {name: whole(p) for name, p in model.named_parameters()}
        self.splits_batch, self.dtype = engine not in ("alone", "tensor"), dtype
        if engine in ("ddp", "zero"):
            self.wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True)
        elif engine == "fsdp":
            fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        elif engine == "tensor":  # sharded, replicated and plain parameters together
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
        if engine == "zero":
            self.optimizer = ZeroRedundancyOptimizer(model.parameters(), nearone.Adam, **SETTINGS)
        else:
            self.optimizer = nearone.Adam(model.parameters(), **SETTINGS)
        self.monitor = nearone.Monitor(
            self.optimizer, path, level="full", model=model, window=WINDOW
        )
        self.norms, self.collectives = [], []

    def train(self, steps):
        for step in steps:
            batch = torch.randn(8, 6, generator=torch.Generator().manual_seed(step)).to(self.dtype)
            if self.splits_batch:
                batch = batch.chunk(dist.get_world_size())[dist.get_rank()]
            self.optimizer.zero_grad()
            nn.functional.mse_loss(self.wrapped(batch[:, :5]), batch[:, 5:]).backward()
            if step == 4 and self.splits_batch and dist.get_rank() == 1:
                getattr(self.optimizer, "optim", self.optimizer).engine.drop_plan()  # replans alone
            with counting(dist, "all_gather") as calls:
                self.optimizer.step()
            self.monitor.log(loss=step)
            self.collectives.append(len(calls))
            self.norms.append(getattr(self.optimizer, "optim", self.optimizer).grad_norm.item())
        return self

    def outcome(self):
        self.monitor.close()
        bounds = [b for b in self.monitor.bounds(self.start) if b.value is not None]
        return {
            "weights": {name: whole(p) for name, p in self.model.named_parameters()},
            "norms": self.norms[-3:],
            "measure": self.monitor.measure("gradient", radius=1.0),
            "bounds": {f"{b.name} {b.measure}": (b.value, b.measured) for b in bounds},
        }

    def checkpoint(self):
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer, "monitor": self.monitor.state_dict()}


def resumed(engine, folder, path=None):
    """`get_state_dict` takes a step of its own on a fresh optimizer, with the monitor watching."""
    training = Training(engine, path)
    dcp.load(saved := training.checkpoint(), checkpoint_id=folder)
    set_state_dict(
        training.model,
        training.optimizer,
        model_state_dict=saved["model"],
        optim_state_dict=saved["optimizer"],
    )
    training.monitor.load_state_dict(saved["monitor"])
    return training


@contextmanager
def counting(module, name):
    calls, original = [], getattr(module, name)

    def counted(*arguments, **keywords):
        calls.append(arguments)
        return original(*arguments, **keywords)

    setattr(module, name, counted)
    try:
        yield calls
    finally:
        setattr(module, name, original)


def fail_in_a_window(path):
    """A NaN at step 399 and an error after step 400. Returns how many gathers there were."""
    model = DistributedDataParallel(nn.Linear(3, 3))
    optimizer = ZeroRedundancyOptimizer(model.parameters(), nearone.Adam, lr=0.01)
    monitor = nearone.Monitor(optimizer, path, model=model.module)
    with counting(dist, "all_gather") as calls, suppress(OSError), monitor:
        for step in range(1, 401):
            optimizer.zero_grad()
            model(torch.full((3,), torch.nan if step == 399 else 1.0)).sum().backward()
            optimizer.step()
            monitor.log(loss=step)
            if step == 100 and dist.get_rank() == 0:  # a kill here would lose no rate
                while len(nearone.load_run(path).steps.get("loss", ())) < 100:
                    time.sleep(0.05)
        raise OSError
    return len(calls)


def clipped_norm_without_a_monitor():
    model = nn.Linear(2, 2)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), nearone.SGD, max_grad_norm=1.0)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return optimizer.optim.grad_norm.item()


def packed_checkpoint(engine, folder=None):
    """Packed moments and an average: converted from float32 after some steps, or else loaded."""
    training = Training(engine, dtype=torch.float32)
    model, plain = training.model, training.optimizer
    optimizer = nearone.Adam(model.parameters(), state_dtype="packed", ema_decay=0.5)
    if folder:
        weights, state = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    else:
        training.train(range(2))
        saved = plain.state_dict()
        saved["param_groups"] = optimizer.state_dict()["param_groups"]
        for own in saved["state"].values():
            own["exp_avg"] *= 1e3  # so that each shard alone would choose another unit
            del own["max_corrected_exp_avg_sq"]
        for index, parameter in enumerate(model.parameters()):
            saved["state"][index]["ema"] = parameter.detach() / 2
        optimizer.load_state_dict(saved)
        for parameter in model.parameters():  # the matrices stay as they were converted
            parameter.grad = parameter.grad if parameter.dim() == 1 else None
        optimizer.step()
        optimizer.step()
    with optimizer.averaged():
        averaged = list(map(whole, model.parameters()))
    moments = optimizer.unpacked_state_dict()["state"]
    keys = "exp_avg", "exp_avg_sq"
    contents = {
        "averaged": averaged,
        "weights": list(map(whole, model.parameters())),
        "moments": [whole(moments[index][key]) for index in sorted(moments) for key in keys],
    }
    return dict(
        zip(["model", "optimizer"], get_state_dict(model, optimizer), strict=True)
    ), contents


def main(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    results = {}
    for engine in ("ddp", "zero", "fsdp", "tensor"):
        with counting(torch_ops, "run") as calls:
            training = Training(engine, folder / engine).train(range(STEPS))
        results[engine] = training.outcome()
        results[engine, "collectives"] = training.collectives
        results[engine, "eager weights"] = len(calls)

    for engine in ("ddp", "fsdp"):
        path, checkpoint = folder / f"{engine}-resumed", folder / f"{engine}-checkpoint"
        training = Training(engine, path).train(range(SAVED_AT))
        dcp.save(training.checkpoint(), checkpoint_id=checkpoint)
        training.train(range(50, 53)).monitor.close()
        training = resumed(engine, checkpoint, path).train(range(SAVED_AT, STEPS))
        results[engine, "resumed"] = training.outcome()
    training = resumed("fsdp", folder / "alone-checkpoint").train(range(SAVED_AT, STEPS))
    results["alone", "resumed"] = training.outcome()

    first, second = Training("zero").train(range(SAVED_AT)), Training("zero")
    second.model.load_state_dict(first.model.state_dict())
    for receiver in range(2):
        first.optimizer.consolidate_state_dict(to=receiver)
        if receiver == rank:
            second.optimizer.load_state_dict(copy.deepcopy(first.optimizer.state_dict()))
    second.monitor.load_state_dict(first.monitor.state_dict())
    results["zero", "resumed"] = second.train(range(SAVED_AT, STEPS)).outcome()

    results["gathers of a failing run"] = fail_in_a_window(folder / "failed")
    results["zero's norm"] = clipped_norm_without_a_monitor()
    saved, results["packed"] = packed_checkpoint("fsdp")
    dcp.save(saved, checkpoint_id=folder / "packed-checkpoint")
    results["packed", "resharded"] = packed_checkpoint("tensor", folder / "packed-checkpoint")[1]

    results["bfloat16"] = Training("ddp", dtype=torch.bfloat16).train(range(STEPS)).outcome()
    old_style = FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu"))
    try:
        nearone.Adam(old_style.parameters(), max_grad_norm=1.0).step()
    except ValueError as error:
        results["fsdp1"] = str(error)
    results["muon"] = import_module("muon_ranks").on_two_ranks()  # it lies beside this script
    torch.save(results, folder / f"rank{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
