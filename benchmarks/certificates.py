"""How tight the sharp bound is, and how well `cooldown_gain` foretells a real decay."""

import copy
import math

import torch
from torch import nn

import nearone
from benchmarks.timing import table, target
from benchmarks.training import Job, character_mlp, linear_decay, transformer
from nearone.cli import demo
from nearone.workloads.synthetic import NoisyQuadratic

STEPS, WINDOW, DECAY_STEPS = 1500, 500, 300
SEEDS = (11, 12)  # the estimator was designed on others


def bounds_after(job, optimizer, rates):
    with nearone.Monitor(optimizer, level="full") as monitor:
        job.train(optimizer, rates)
    return {(bound.name, bound.measure): bound for bound in monitor.bounds()}


def sharp_on_the_transformer():
    schedules = {
        "constant": [demo.LR] * STEPS,
        "linear decay": linear_decay(demo.LR, STEPS),
        "cosine decay": [demo.LR * math.cos(math.pi / 2 * k / STEPS) ** 2 for k in range(STEPS)],
    }
    rows = []
    for name, rates in schedules.items():
        job = transformer(SEEDS[0])
        bounds = bounds_after(job, nearone.AdamW(job.model.parameters()), rates)
        sharp = {measure: bounds["sharp", measure] for measure in ("momentum", "gradient")}
        rows.append({"Rate": name} | {m: b.value / b.measured for m, b in sharp.items()})
    table("Sharp bound over its measure: the demo's transformer under AdamW", rows)
    target("worst", max(row[m] for row in rows for m in ("momentum", "gradient")), at_most=3)


def quadratic():
    noise = torch.utils.data.TensorDataset(torch.randn(4096, 20))
    return Job(NoisyQuadratic(20), noise, lambda model, batch: model(batch[0]), 16)


def smooth_mlp():
    """tanh and dense inputs, so that no gradient is 0 and the theorems are finite."""
    inputs = torch.randn(4096, 10)
    data = torch.utils.data.TensorDataset(
        inputs, inputs[:, :1].sin() + inputs[:, 1:2] * inputs[:, 2:3]
    )
    model = nn.Sequential(nn.Linear(10, 16), nn.Tanh(), nn.Linear(16, 1))
    return Job(model, data, lambda model, b: nn.functional.mse_loss(model(b[0]), b[1]), 16)


def sharp_against_the_theorems():
    rows = []
    for name, make in ("quadratic", quadratic), ("MLP", smooth_mlp):
        for theorem in ("3.1", "3.3"):
            torch.manual_seed(SEEDS[0])
            job = make()
            optimizer = nearone.Adam(job.model.parameters(), **nearone.theorem_settings(theorem))
            bounds = bounds_after(job, optimizer, [0.01] * 2000)
            rows.append({"Problem": name, "Theorem": theorem})
            for m in ("momentum", "gradient"):
                rows[-1][m] = round(
                    bounds[f"theorem {theorem}", m].value / bounds["sharp", m].value
                )
    table("The theorem over the sharp bound", rows)
    target("least", min(row[m] for row in rows for m in ("momentum", "gradient")), at_least=100)


def cooldown_ratios(job, lr):
    """For each window of 4000 steps, the estimate over the gain of a copy that really decays."""
    optimizer, ratios = nearone.AdamW(job.model.parameters()), []
    with nearone.Monitor(optimizer, window=WINDOW) as monitor:
        for _ in range(4000 // WINDOW):
            job.train(optimizer, [lr] * WINDOW)
            if (estimate := monitor.cooldown_gain()) is not None:
                model, decaying = copy.deepcopy((job.model, optimizer))
                job.train(decaying, linear_decay(lr, DECAY_STEPS), model)
                estimate /= job.score() - job.score(model)
            ratios.append(estimate)
    return ratios


def cooldown():
    for name, make, lr in ("transformer", transformer, demo.LR), ("MLP", character_mlp, 5e-3):
        runs = [cooldown_ratios(make(seed), lr) for seed in SEEDS]
        rows = [{str((i + 1) * WINDOW): r or "none" for i, r in enumerate(run)} for run in runs]
        table(f"cooldown_gain over the real gain, by the window's last step: {name}", rows)
        given = [ratio for run in runs for ratio in run if ratio is not None]
        late = [ratio is not None for run in runs for ratio in run[len(run) // 2 :]]
        target(
            "share within a factor 2", sum(0.5 <= r <= 2 for r in given) / len(given), at_least=0.8
        )
        target("share of the second half with a value", sum(late) / len(late), at_least=0.51)


def main():
    sharp_against_the_theorems()
    sharp_on_the_transformer()
    cooldown()
