"""Run as a program: on two ranks, each trainer makes a "whole" record and a "resumed" one."""

import os
import sys
from datetime import timedelta
from pathlib import Path

from integrations import lightning_problem, transformers_problem
from integrations.problem import make_loader
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import distributed, multiprocessing
from torch.distributed.fsdp import fully_shard

from nearone.integrations.lightning import MonitorCallback

RANKS = 2


class ShardedModule(lightning_problem.Module):
    def configure_model(self):
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


def fit_lightning(folder, record, resume, module, strategy):
    trainer = lightning_problem.make_trainer(
        folder,
        MonitorCallback(record, level="full", window=4),
        lightning_problem.every_epoch(folder),
        devices=RANKS,
        strategy=strategy,
    )
    trainer.fit(module, make_loader(), ckpt_path=folder / "epoch=0.ckpt" if resume else None)


def lightning_ddp(*arguments):
    fit_lightning(*arguments, lightning_problem.Module(), "ddp")


def lightning_fsdp2(*arguments):
    strategy = ModelParallelStrategy(data_parallel_size=RANKS, tensor_parallel_size=1)
    fit_lightning(*arguments, ShardedModule(), strategy)


def transformers_ddp(folder, record, resume):
    trainer = transformers_problem.make_trainer(folder, gradient_accumulation_steps=1)
    transformers_problem.watch(trainer, record)
    trainer.train(str(folder / "checkpoint-5") if resume else None)


def run_rank(rank, root):
    # With these set, the trainers take the processes and the group as they find them.
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    distributed.init_process_group(
        "gloo", (root / "store").as_uri(), timedelta(minutes=2), RANKS, rank
    )
    for train in (lightning_ddp, transformers_ddp, lightning_fsdp2):
        folder = root / train.__name__
        for name, resume in (("whole", False), ("resumed", False), ("resumed", True)):
            train(folder / f"{name}-checkpoints", folder / name, resume)
            distributed.barrier()
        (folder / "finished").touch()
    distributed.destroy_process_group()


if __name__ == "__main__":
    # Forked, so that the libraries are imported once.
    multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), RANKS, start_method="fork")
