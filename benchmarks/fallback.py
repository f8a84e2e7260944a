"""The step in torch operations, which devices without Triton get, forced on the CPU."""

from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import nearone
from benchmarks.shapes import SHAPE_SETS, parameters
from benchmarks.timing import interleaved, table, target
from nearone.engine import tasks
from nearone.kernels import layout


class Counted(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        self.count += 1
        return function(*arguments, **keywords or {})


def operations(step):
    """With slices of the size that an accelerator gets."""
    with mock.patch.object(layout, "_CPU_SLICE", layout._DEVICE_SLICE), Counted() as counted:
        step()
    return counted.count


def measure(name, shapes):
    steps = {
        "ours": nearone.Adam(parameters(shapes)).step,
        "torch": torch.optim.Adam(parameters(shapes), foreach=True).step,
    }
    times = interleaved(steps, seconds=2, least_rounds=5)
    ours, theirs = map(operations, steps.values())
    return {
        "Shapes": name,
        "Time": times["ours"] / times["torch"],
        "Operations": ours / theirs,
        "nearone's": ours,
        "torch's": theirs,
    }


def main():
    with mock.patch.object(tasks, "kernel_takes", return_value=False):
        sets = {"100 tensors": [(64, 64)] * 100, **SHAPE_SETS}
        rows = [measure(name, shapes) for name, shapes in sets.items()]
    table("float32 Adam in torch operations, over torch's foreach step", rows)
    target("worst time", max(row["Time"] for row in rows), at_most=1.5)
    target("worst operations", max(row["Operations"] for row in rows), at_most=2)
