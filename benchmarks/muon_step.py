"""Muon's step alone, against torch's, on the matrices of six models."""

import math
from statistics import geometric_mean

import torch

import nearone
from benchmarks.shapes import SHAPE_SETS, parameters, weight_count
from benchmarks.timing import duration, interleaved, table, target
from nearone.optim.muon import MuonWithAdamW
from nearone.torch_internals import cpu_has_bfloat16_products

EMBEDDINGS = ((96, 128), (50257, 768))
MOST_WEIGHTS_WITHOUT_BFLOAT16 = 10**6  # torch takes a minute a step on the larger sets


def matrices(name):
    """Kernels are flattened, as torch's Muon needs. GPT-2's equal blocks are cut from 12 to 2."""
    shapes = [x for x in SHAPE_SETS[name] if len(x) > 1 and x not in EMBEDDINGS]
    return [(x[0], math.prod(x[1:])) for x in shapes][: 8 if name == "GPT-2" else None]


def measure(name):
    shapes = matrices(name)
    optimizers = {
        "torch": torch.optim.Muon(parameters(shapes)),
        "ours": nearone.Muon(parameters(shapes)),
        "for_model": MuonWithAdamW(parameters(shapes), use_muon=True),
    }
    times = interleaved({key: x.step for key, x in optimizers.items()}, seconds=1, least_rounds=5)
    return {
        "Shapes": name,
        "Matrices": len(shapes),
        "torch": duration(times["torch"]),
        "nearone.Muon": times["torch"] / times["ours"],
        "for_model's": times["torch"] / times["for_model"],
    }


def main():
    is_native = cpu_has_bfloat16_products()
    limit = math.inf if is_native else MOST_WEIGHTS_WITHOUT_BFLOAT16
    names = [x for x in SHAPE_SETS if x == "LoRA" or weight_count(matrices(x)) <= limit]
    rows = list(map(measure, names))
    table(
        f"Muon's step {'with' if is_native else 'without'} native bf16: torch's time over ours",
        rows,
    )
    ratios = [row["nearone.Muon"] for row in rows]
    target("geometric mean", geometric_mean(ratios), at_least=2 if is_native else 10)
    target("worst", min(ratios), at_least=1)
