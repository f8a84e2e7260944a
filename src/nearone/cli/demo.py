"""`nearone demo`: the same training with nearone's AdamW and with torch's."""

import argparse
import copy
from statistics import fmean, median
from time import perf_counter

import torch
from torch import Tensor
from tqdm import trange

import nearone
from nearone.workloads.text import (
    Characters,
    CharTransformer,
    next_character_loss,
    python_documentation,
)

CONTEXT, BATCH_SIZE, LR = 32, 16, 3e-3


class Trainee:
    """A model with its optimizer, and how its steps went."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.losses: list[float] = []
        self.step_times: list[float] = []
        self.iteration_times: list[float] = []

    def train_on(self, batch: tuple[Tensor, ...]) -> None:
        start = perf_counter()
        self.optimizer.zero_grad()
        loss = next_character_loss(self.model, batch)
        loss.backward()
        stepping = perf_counter()
        self.optimizer.step()
        end = perf_counter()
        self.losses.append(loss.item())
        self.step_times.append(end - stepping)
        self.iteration_times.append(end - start)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps < 1:
        raise ValueError(f"--steps must be at least 1, got {arguments.steps}.")
    torch.manual_seed(0)
    data = Characters(python_documentation(), CONTEXT)
    model = CharTransformer(len(data.alphabet), CONTEXT)
    twin = copy.deepcopy(model)
    trainees = {
        "nearone.AdamW": Trainee(model, nearone.AdamW(model.parameters(), lr=LR)),
        "torch.optim.AdamW": Trainee(twin, torch.optim.AdamW(twin.parameters(), lr=LR)),
    }
    for _ in trange(arguments.steps, unit="step"):
        batch = data[torch.randint(len(data), (BATCH_SIZE,))]
        for trainee in trainees.values():
            trainee.train_on(batch)
    for name, trainee in trainees.items():
        print(
            f"{name:<18} loss {fmean(trainee.losses[-100:]):.3f}, "
            f"step {median(trainee.step_times) * 1e3:.2f} ms, "
            f"iteration {median(trainee.iteration_times) * 1e3:.2f} ms"
        )
    return 0
