"""The loss that three models reach with packed state, beside float32 and 8-bit state."""

from functools import partial
from statistics import fmean

import torch
from torch import nn

import nearone
from benchmarks import peers
from benchmarks.timing import table, target
from benchmarks.training import Job, linear_decay, transformer
from nearone.cli import demo
from nearone.workloads import images, text

SEEDS = (0, 1, 2)
PACKED = partial(nearone.AdamW, state_dtype="packed")
SETUPS = {
    "float32": (torch.float32, nearone.AdamW),
    "packed": (torch.float32, PACKED),
    "packed, bf16 weights": (torch.bfloat16, PACKED),
    **{name: (torch.float32, build) for name, build in peers.EIGHT_BIT.items()},
    **{f"{name}, bf16 weights": (torch.bfloat16, x) for name, x in peers.EIGHT_BIT.items()},
}


def cnn(seed):
    data = images.fashion_cnn().dataset
    torch.manual_seed(seed)
    pixels, *layers = images.cnn()

    def loss(model, batch):
        logits = model(pixels(batch[0]).to(model[0].weight.dtype))
        return nn.functional.cross_entropy(logits.float(), batch[1])

    return Job(nn.Sequential(*layers), data, loss, 64)


def distilgpt2(seed):
    """On 64 tokens of Python's documentation a step, without dropout."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    tokens = AutoTokenizer.from_pretrained(name)(text.python_documentation()[:100_000]).input_ids
    data = torch.tensor(tokens[: len(tokens) // 64 * 64]).view(-1, 64)
    model = AutoModelForCausalLM.from_pretrained(name).eval()
    torch.manual_seed(seed)
    return Job(model, data, lambda model, batch: model(batch, labels=batch).loss, 1, scored=16)


JOBS = {
    "transformer": (transformer, demo.LR, 1000),
    "CNN": (cnn, 3e-3, 1500),
    "distilgpt2": (distilgpt2, 1e-4, 20),
}


def final_loss(job_name, setup, seed):
    (make, lr, steps), (dtype, build) = JOBS[job_name], SETUPS[setup]
    job = make(seed)
    optimizer = build(job.model.to(dtype).parameters(), lr=lr, weight_decay=0.01)
    job.train(optimizer, linear_decay(lr, steps))
    return job.score(job.model.float())


def report(job, losses):
    gaps = {
        name: [100 * (loss / base - 1) for loss, base in zip(row, losses["float32"], strict=True)]
        for name, row in losses.items()
    }
    rows = [
        {"State": name, "Mean loss": f"{fmean(row):.4f}", "Gap": f"{fmean(gaps[name]):+.2f}%"}
        | {f"Seed {seed}": f"{gap:+.2f}%" for seed, gap in zip(SEEDS, gaps[name], strict=True)}
        for name, row in losses.items()
    ]
    table(f"{job}: loss after {JOBS[job][2]} steps of linear decay, and its gap to float32's", rows)
    for name in ("packed", "packed, bf16 weights"):
        target(f"{job}, {name}, mean gap in percent", abs(fmean(gaps[name])), at_most=1)


def late_step(build, beta2):
    """The mean step of the coordinates whose gradients have shrunk tenfold, 3 / (1 - β2) later."""
    torch.manual_seed(0)
    p, memory, total = nn.Parameter(torch.zeros(4096)), round(1 / (1 - beta2)), 0.0
    optimizer, scale = build([p], lr=1.0, betas=(0.9, beta2), weight_decay=0), torch.ones(4096)
    for step in range(4 * memory):
        if step == memory:
            scale[::2] = 0.1
        p.data.zero_()
        p.grad = (torch.randn(4096) + 0.3) * scale
        optimizer.step()
        if step >= 4 * memory - 100:
            total += p.data[::2].abs().mean().item()
    return total


def shrinking_gradients(beta2):
    exact, builders = late_step(nearone.AdamW, beta2), {"packed": PACKED, **peers.EIGHT_BIT}
    row = {name: late_step(build, beta2) / exact for name, build in builders.items()}
    table(f"β2 = {beta2}: the step over float32's, after the gradient has shrunk tenfold", [row])
    target("packed, gap in percent", 100 * abs(row["packed"] - 1), at_most=10)


def main():
    for beta2 in 0.999, 0.9999:
        shrinking_gradients(beta2)
    for job in JOBS:
        report(job, {name: [final_loss(job, name, seed) for seed in SEEDS] for name in SETUPS})
