"""The loss that the demo's transformer reaches with 16-bit storage."""

from statistics import fmean

import torch

import nearone
from benchmarks.timing import table, target
from benchmarks.training import linear_decay, transformer
from nearone.cli import demo

STEPS, SEEDS = 1500, (0, 1, 2)
SETUPS = {
    "float32": (torch.float32, nearone.AdamW),
    "bf16 state": (torch.float32, lambda params: nearone.AdamW(params, state_dtype=torch.bfloat16)),
    "bf16 weights and state": (torch.bfloat16, nearone.AdamW),
    "torch, bf16 weights and state": (torch.bfloat16, torch.optim.AdamW),
}


def final_loss(seed, dtype, build):
    job = transformer(seed)
    job.model.to(dtype)
    job.train(build(job.model.parameters()), linear_decay(demo.LR, STEPS))
    return job.score(job.model.float())


def main():
    losses = {name: [final_loss(seed, *setup) for seed in SEEDS] for name, setup in SETUPS.items()}
    gaps = {
        name: [100 * (loss / base - 1) for loss, base in zip(row, losses["float32"], strict=True)]
        for name, row in losses.items()
    }
    rows = [
        {"Storage": name, "Mean loss": f"{fmean(row):.4f}"}
        | {f"Seed {seed}": f"{gap:+.2f}%" for seed, gap in zip(SEEDS, gaps[name], strict=True)}
        for name, row in losses.items()
    ]
    table(f"Loss after {STEPS} steps of linear decay, and its gap to float32's", rows)
    for name in ("bf16 state", "bf16 weights and state"):
        target(f"{name}, worst gap in percent", max(map(abs, gaps[name])), at_most=1)
