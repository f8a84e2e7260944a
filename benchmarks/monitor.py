"""What the monitor adds to a step, with recording and window ends included."""

import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

import torch

import nearone
from benchmarks.shapes import MANY_TENSORS, SHAPE_SETS, parameters, weight_count
from benchmarks.timing import duration, interleaved, table, target

WINDOW = 500
LEVELS = {"basic": "basic", "full": "full", "torch's": "basic"}


def measure(name, shapes, folder):
    params = parameters(shapes)
    steps = {
        "bare": nearone.AdamW(params).step,
        "fused": torch.optim.AdamW(params, fused=True).step,
    }
    optimizers = {"basic": nearone.AdamW(params), "full": nearone.AdamW(params)}
    optimizers["torch's"] = torch.optim.AdamW(params, fused=True)
    monitors = {}
    for kind, optimizer in optimizers.items():
        # Window ends are too rare for a median to see, so they are timed apart and shared out.
        monitor = monitors[kind] = nearone.Monitor(
            optimizer, folder / kind, level=LEVELS[kind], window=10**9
        )

        def step(optimizer=optimizer, monitor=monitor):
            optimizer.step()
            monitor.log(loss=1.0)

        steps[kind] = step
    times = interleaved(steps, seconds=8, turn=0.15)
    for kind, monitor in monitors.items():
        monitor.close()
        times[kind] += window_end(optimizers[kind], kind, folder, times[kind]) / WINDOW
    return {
        "Shapes": name,
        "Bare step": duration(times["bare"]),
        "Basic": times["basic"] / times["bare"],
        "Full": times["full"] / times["bare"],
        "torch's fused over basic": times["fused"] / times["basic"],
        "Basic on torch's fused": times["torch's"] / times["fused"],
    }


def window_end(optimizer, kind, folder, step_time):
    """The time that a window's end adds to its last step."""
    times = []
    with nearone.Monitor(optimizer, folder / f"{kind}-ends", level=LEVELS[kind], window=2):
        for _ in range(3):
            optimizer.step()
            start = perf_counter()
            optimizer.step()
            times.append(perf_counter() - start)
    return median(times) - step_time


def main():
    rows = {}
    for name, shapes in SHAPE_SETS.items():
        with tempfile.TemporaryDirectory() as folder:
            rows[name] = measure(name, shapes, Path(folder))
    table("A monitored step's time over a bare one's", rows.values())
    large = [row for name, row in rows.items() if weight_count(SHAPE_SETS[name]) >= 10**6]
    target("basic, worst from 1M weights", max(row["Basic"] for row in large), at_most=1.25)
    target("full, worst from 1M weights", max(row["Full"] for row in large), at_most=3)
    leads = (rows[name]["torch's fused over basic"] for name in MANY_TENSORS)
    target("fused over basic, worst many-tensor set", min(leads), at_least=1)
    worst = max(row["Basic on torch's fused"] for row in rows.values())
    target("basic on torch's fused AdamW, over that alone", worst, at_most=2)
