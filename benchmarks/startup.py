"""A whole 1,000-step script on a small MLP, from the interpreter's start to its exit."""

import os
import subprocess
import sys
import tempfile
from statistics import median
from time import perf_counter

from benchmarks.timing import duration, table, target

SCRIPT = """
import torch
from torch import nn
{imports}
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = {optimizer}
inputs, labels = torch.randn(4096, 64), torch.randint(10, (4096,))
for rows in torch.randint(4096, (1000, 64)):
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
    optimizer.step()
"""
SCRIPTS = {
    "nearone": SCRIPT.format(
        imports="import nearone", optimizer="nearone.AdamW(model.parameters())"
    ),
    "torch": SCRIPT.format(
        imports="", optimizer="torch.optim.AdamW(model.parameters(), fused=True)"
    ),
}


def run(script, bytecode):
    """Seconds and peak megabytes, with Python's bytecode kept in the given folder."""
    environment = os.environ | {"PYTHONPYCACHEPREFIX": bytecode, "PYTHONDONTWRITEBYTECODE": ""}
    start = perf_counter()
    process = subprocess.Popen([sys.executable, "-c", script], env=environment)
    _, status, usage = os.wait4(process.pid, 0)
    seconds, process.returncode = perf_counter() - start, status
    assert status == 0
    return seconds, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def summary(case, turns):
    (ours, our_memory), (theirs, their_memory) = (
        map(median, zip(*side, strict=True)) for side in zip(*turns, strict=True)
    )
    return {
        "Case": case,
        "nearone": duration(ours),
        "torch's fused": duration(theirs),
        "Speed-up": theirs / ours,
        "More memory, MB": round(our_memory - their_memory),
    }


def main():
    # nearone caches nothing, so a first run lacks only bytecode, and not even that after pip.
    with tempfile.TemporaryDirectory() as folder:
        turns = [
            [run(script, f"{folder}/{name}{cache}") for name, script in SCRIPTS.items()]
            for cache in [0, 1, 2] + [0] * 7
        ]
    usual, first = summary("A usual run", turns[3:]), summary("With no bytecode", turns[:3])
    table("A 1,000-step script from start to exit", [usual, first])
    target("speed-up of a usual run", usual["Speed-up"], at_least=1.3)
    target("more memory, in MB", usual["More memory, MB"], at_most=50)
    target("first run over torch's", 1 / first["Speed-up"], at_most=1.2)
