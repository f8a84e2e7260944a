"""The runner and the tuning calls against hand-written loops, and `gradient_noise`'s errors."""

import random
from functools import partial
from statistics import median
from time import process_time

import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split

import nearone
from benchmarks.timing import duration, table, target
from nearone.trials import Runner, Trial
from nearone.workloads import load_workload

LOOPS = (("digits-logistic", 1000, 32), ("fashion-mlp", 1000, 64))
ROUNDS, CALL_ROUNDS, NOISE_SEEDS = 9, 2, 5
SIGNALS, BATCH_SIZE, TARGET_LOSS = 1_000_000, 64, 0.1
NOISE_GROUP = 32  # the samples in each of gradient_noise's passes, by default


def by_hand(workload, trial):
    """What a user would write, with the same optimizer and the same final evaluation."""
    inputs, targets = workload.dataset.tensors
    model = workload.model()
    optimizer = nearone.Adam(model.parameters(), lr=trial.lr)
    for step in range(trial.steps):
        rows = torch.randint(len(inputs), (trial.batch_size,))
        optimizer.zero_grad()
        workload.loss(model, (inputs[rows], targets[rows])).backward()
        optimizer.param_groups[0]["lr"] = trial.lr * (1 - step / trial.steps)
        optimizer.step()
    with torch.no_grad():
        return workload.loss(model, workload.validation[: trial.eval_samples]).item()


def compared(ours, theirs, rounds):
    """The median process time of each, and the median of their ratios, in shuffled turns."""
    contenders = {"by hand": theirs, "nearone": ours}
    times, shuffler = {name: [] for name in contenders}, random.Random(0)
    for _ in range(rounds):
        for name in shuffler.sample(list(contenders), len(contenders)):
            start = process_time()
            contenders[name]()
            times[name].append(process_time() - start)
    pairs = zip(times["nearone"], times["by hand"], strict=True)
    medians = {name: duration(median(samples)) for name, samples in times.items()}
    return medians | {"ratio": median(ours / theirs for ours, theirs in pairs)}


def overhead(name, steps, batch_size):
    """A whole `Runner.run` of one trial, with its reading of the data for the cache's key."""
    workload = load_workload(name)
    trial = Trial(lr=1e-3, steps=steps, batch_size=batch_size, schedule="linear")
    by_hand(workload, trial)  # compiles the step
    return {"workload": name, "steps × batch": f"{steps} × {batch_size}"} | compared(
        lambda: Runner(progress=False).run(workload, [trial]),
        lambda: by_hand(workload, trial),
        ROUNDS,
    )


def signals():
    """A workload that no search was designed on: a CNN on a million short random signals."""
    torch.manual_seed(0)
    inputs = torch.randn(SIGNALS, 1, 32)
    targets = 3 * inputs.diff().abs().mean(dim=2) - 3
    training, validation = random_split(TensorDataset(inputs, targets), [0.99, 0.01])

    def model():
        features = nn.Conv1d(1, 16, 5), nn.BatchNorm1d(16), nn.ReLU(), nn.Flatten()
        return nn.Sequential(*features, nn.Dropout(0.1), nn.Linear(16 * 28, 1))

    def loss(model, batch):
        return nn.functional.mse_loss(model(batch[0]), batch[1])

    return nearone.Workload(model, training, loss, validation=validation)


def plain_training(workload, samples, batch_size):
    """One run on that many samples, with no evaluation."""
    inputs, targets = workload.dataset.dataset.tensors
    model = workload.model()
    optimizer = nearone.Adam(model.parameters())
    for rows in torch.randint(len(inputs), (samples,)).split(batch_size):
        optimizer.zero_grad()
        workload.loss(model, (inputs[rows], targets[rows])).backward()
        optimizer.step()


def call_costs():
    """Each whole call, with its evaluations and its reading of the data for the cache's key."""
    workload = signals()
    calls = {
        "advise": lambda: nearone.advise(workload, 1000, BATCH_SIZE, runner=Runner(progress=False)),
        "critical_batch_size": lambda: nearone.critical_batch_size(
            workload, TARGET_LOSS, runner=Runner(progress=False)
        ),
        "gradient_noise": lambda: nearone.gradient_noise(workload, workload.build()),
    }
    for name, call in calls.items():
        samples = call().samples_used  # also warms up
        batch_size = NOISE_GROUP if name == "gradient_noise" else BATCH_SIZE
        plain = partial(plain_training, workload, samples, batch_size)
        about = {"call": name, "samples": f"{samples:,}", "batch by hand": batch_size}
        yield about | compared(call, plain, CALL_ROUNDS)


def per_sample_truth(workload, model):
    """σ² and ‖∇f‖² from the gradient of every sample, through torch.func."""

    def loss(weights, *sample):
        def forward(inputs):
            return torch.func.functional_call(model, weights, inputs)

        return workload.loss(forward, [part[None] for part in sample])

    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    total, squares, size = 0.0, 0.0, len(workload.dataset)
    for rows in torch.arange(size).split(50):
        each = torch.vmap(torch.func.grad(loss), (None, 0, 0))(weights, *workload.dataset[rows])
        flat = torch.cat([gradient.flatten(1) for gradient in each.values()], dim=1)
        total += flat.sum(dim=0).double()
        squares += flat.square().sum().item()
    square = (total / size).square().sum().item()
    return squares / size - square, square


def closed_form(workload, model):
    return len(model.weights), (model.curvature * model.weights).square().sum().item()


def trained(training):
    training.run()
    return training.model


def noise_errors(name, steps, truth):
    """The largest relative error of each figure over several seeds."""
    workload = load_workload(name)
    trial = Trial(lr=3e-3, steps=steps, batch_size=64)
    (model,) = Runner(progress=False).run(workload, [trial], trained)
    variance, square = truth(workload, model)
    found = [nearone.gradient_noise(workload, model, seed=seed) for seed in range(NOISE_SEEDS)]
    truths = {"variance": variance, "gradient_norm": square**0.5, "scale": variance / square}
    return {
        "workload": name,
        "after steps": steps,
        "samples": f"{found[0].samples_used:,} of {len(workload.dataset):,}",
        "true scale": truths["scale"],
    } | {  # an unresolved figure counts as wholly wrong
        f"{figure} error, %": 100 * max(abs((getattr(n, figure) or 0) / true - 1) for n in found)
        for figure, true in truths.items()
    }


def main():
    torch.set_num_threads(1)
    rows = [overhead(*loop) for loop in LOOPS]
    table("Process time of one trial, interleaved", rows)
    for row in rows:
        target(f"{row['workload']}: runner over a hand-written loop", row["ratio"], at_most=1.1)

    table("Process time of each call, against plain training on as many samples", call_costs())

    rows = [
        noise_errors("quadratic", 200, closed_form),
        noise_errors("digits-mlp", 300, per_sample_truth),
        noise_errors("fashion-mlp", 1000, per_sample_truth),
    ]
    table(f"gradient_noise: the worst of {NOISE_SEEDS} seeds", rows)
    for row in rows:
        worst = max(value for column, value in row.items() if column.endswith("%"))
        target(f"{row['workload']}: largest error of gradient_noise, %", worst, at_most=20)
