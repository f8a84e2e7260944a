"""Adam's step alone, against torch's and DeepSpeed's, and against the memory's bandwidth."""

from importlib.util import find_spec
from statistics import geometric_mean

import torch

import nearone
from benchmarks.shapes import LARGE, SHAPE_SETS, parameters, weight_count
from benchmarks.timing import duration, interleaved, table, target

ADAM_BYTES, ADD_BYTES = 28, 12  # read and written, for each float32 weight


def peers():
    builders = {
        "fused": lambda params: torch.optim.Adam(params, fused=True),
        "default": torch.optim.Adam,
    }
    if find_spec("deepspeed"):
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        builders["DeepSpeed"] = DeepSpeedCPUAdam
    return builders


def measure(name, shapes):
    steps = {peer: build(parameters(shapes)).step for peer, build in peers().items()}
    steps["ours"] = nearone.Adam(parameters(shapes)).step
    if name in LARGE:
        # As many bytes as the step touches, so that the cache helps both alike.
        a, b = (torch.randn(2 * weight_count(shapes)) for _ in range(2))
        steps["add"] = lambda: a.add_(b)
    times = interleaved(steps)
    row = {"Shapes": name, "Weights": f"{weight_count(shapes):,}", "Tensors": len(shapes)}
    row["nearone"] = duration(times["ours"])
    row |= {peer: times[peer] / times["ours"] for peer in peers()}
    row["Bandwidth"] = (
        (ADAM_BYTES / times["ours"]) / (2 * ADD_BYTES / times["add"]) if name in LARGE else ""
    )
    return row


def main():
    rows = [measure(name, shapes) for name, shapes in SHAPE_SETS.items()]
    table("Step alone: each peer's time over ours", rows)
    fused, default = ([row[peer] for row in rows] for peer in ("fused", "default"))
    target("geometric mean against fused", geometric_mean(fused), at_least=2.5)
    target("worst against fused", min(fused), at_least=0.97)
    target("geometric mean against the default", geometric_mean(default), at_least=8)
    target("worst against the default", min(default), at_least=8)
    if "DeepSpeed" in rows[0]:
        target("worst against DeepSpeed", min(row["DeepSpeed"] for row in rows), at_least=1)
    shares = [row["Bandwidth"] for row in rows if row["Shapes"] in LARGE]
    target("worst share of add_'s bandwidth", min(shares), at_least=0.9)
