"""The step inside a real training loop, where the caches are cold."""

import copy
import random
from itertools import pairwise
from statistics import median
from time import perf_counter

import torch
from torch import nn

import nearone
from benchmarks.timing import duration, table, target
from nearone.workloads import text


def mlp_job(*widths):
    layers = [layer for a, b in pairwise(widths) for layer in (nn.Linear(a, b), nn.ReLU())]
    inputs, labels = torch.randn(4096, widths[0]), torch.randint(widths[-1], (4096,))

    def loss(model, rows):
        return nn.functional.cross_entropy(model(inputs[rows]), labels[rows])

    return nn.Sequential(*layers[:-1]), loss, 64


def transformer_job():
    data = text.Characters(text.python_documentation(), 64)
    model = text.CharTransformer(len(data.alphabet), 64, width=128, layers=4)
    return model, lambda model, rows: text.next_character_loss(model, data[rows]), 8


JOBS = {
    "MLP 64-128-10": lambda: mlp_job(64, 128, 10),
    "MLP 784-256-256-10": lambda: mlp_job(784, 256, 256, 10),
    "small transformer": transformer_job,
    "MLP, 12M weights": lambda: mlp_job(1024, 2048, 2048, 2048, 1000),
}
BUILDERS = {
    "ours": nearone.AdamW,
    "fused": lambda params: torch.optim.AdamW(params, fused=True),
    "default": torch.optim.AdamW,
}


def measure(name, job, seconds=12.0, turn=5):
    start_model, loss, batch_size = job()
    models = {who: copy.deepcopy(start_model) for who in BUILDERS}
    optimizers = {who: build(models[who].parameters()) for who, build in BUILDERS.items()}
    steps, iterations = ({who: [] for who in BUILDERS} for _ in range(2))
    deadline = perf_counter() + seconds
    while perf_counter() < deadline:
        batches = torch.randint(4096, (turn, batch_size))
        for who, optimizer in random.sample(list(optimizers.items()), len(optimizers)):
            for index, rows in enumerate(batches):
                start = perf_counter()
                optimizer.zero_grad()
                loss(models[who], rows).backward()
                middle = perf_counter()
                optimizer.step()
                end = perf_counter()
                if index:  # the first of a turn finds another model in the caches
                    steps[who].append(end - middle)
                    iterations[who].append(end - start)
    row = {"Model": name}
    for what, times in ("step", steps), ("iteration", iterations):
        ours = median(times.pop("ours"))
        row[f"nearone's {what}"] = duration(ours)
        row |= {f"{who} {what}": median(samples) / ours for who, samples in times.items()}
    return row


def main():
    rows = {name: measure(name, job) for name, job in JOBS.items()}
    table("In a training loop: torch's time over ours", rows.values())
    target("worst step against fused", min(r["fused step"] for r in rows.values()), at_least=1)
    target("small transformer's step", rows["small transformer"]["fused step"], at_least=1.7)
