"""What schedules, subnormal moments and temporaries cost."""

import subprocess
import sys

import torch

import nearone
from benchmarks.shapes import SHAPE_SETS, parameters, weight_count
from benchmarks.timing import interleaved, table, target

PEAK_MEMORY = """
import resource, nearone
from benchmarks.shapes import SHAPE_SETS, parameters
nearone.AdamW(parameters([(8,)])).step()
optimizer = nearone.AdamW(parameters(SHAPE_SETS["GPT-2"]))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
optimizer.step(); optimizer.step()
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def in_new_process(code):
    return float(subprocess.check_output([sys.executable, "-c", code]))


def schedule_cost(name):
    """On the same tensors, since where they lie in memory matters more than the schedule does."""
    params = parameters(SHAPE_SETS[name])
    plain, scheduled = nearone.Adam(params), nearone.Adam(params, **nearone.theorem_settings("3.2"))
    plain.step()
    scheduled.state.update(plain.state)
    monotone = nearone.Adam(params, monotone=True)
    monotone.state.update({p: dict(state) for p, state in plain.state.items()})
    times = interleaved({"plain": plain.step, "all": scheduled.step, "max": monotone.step}, 3)
    ratios = {"All three power laws": times["all"], "monotone=True": times["max"]}
    return {"Shapes": name} | {what: time / times["plain"] for what, time in ratios.items()}


def subnormal_cost(**settings):
    faded, busy = (parameters(SHAPE_SETS["MLP 784-256-256-10"]) for _ in range(2))
    optimizer = nearone.Adam(faded, **settings)
    for step in range(2001):
        for p in faded:
            p.grad.fill_(step == 0)
        optimizer.step()
    times = interleaved({"faded": optimizer.step, "busy": nearone.Adam(busy, **settings).step}, 2)
    return times["faded"] / times["busy"]


def main():
    # First, while this process is small: a child's peak memory starts from its parent's.
    grown = in_new_process(PEAK_MEMORY) * (1 if sys.platform == "darwin" else 1024)
    rows = [schedule_cost(name) for name in SHAPE_SETS]
    table("Time over that of constant settings", rows)
    target("worst cost of schedules", max(r["All three power laws"] for r in rows), at_most=1.05)
    target("step after 2000 zero gradients, over a usual one", subnormal_cost(), at_most=1.1)
    # With so small an eps the kernel keeps subnormals, and with this β2 v has become one.
    kept = subnormal_cost(eps=1e-20, betas=(0.9, 0.95))
    target("the same with eps = 1e-20", kept, at_most=1.1)
    model_bytes = weight_count(SHAPE_SETS["GPT-2"]) * torch.float32.itemsize
    target("peak memory beyond m and v, in models", grown / model_bytes - 2, at_most=0.05)
