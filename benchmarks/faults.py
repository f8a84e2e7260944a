"""Healthy training runs, and runs with one planted fault each."""

import math
import random
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch

import nearone
from benchmarks.tiny_models import SAMPLES, VALIDATION

STEPS = 800


def cosine(done):
    return (1 + math.cos(math.pi * done)) / 2


SCHEDULES = {  # the share of the peak rate, by the share of the run that is done
    "constant": lambda t: 1.0,
    "cosine": lambda t: (t + 0.002) / 0.052 if t < 0.05 else cosine((t - 0.05) / 0.95),
    "linear": lambda t: 1 - t,
    "one-cycle": lambda t: 1 - 0.96 * cosine(t / 0.3) if t < 0.3 else cosine((t - 0.3) / 0.7),
    "restarts": lambda t: cosine(t % 0.3 / 0.3),
}


@dataclass(frozen=True)
class Case:
    """How to train, and what the diagnosis should then name (`kind`, at `step`)."""

    kind: str | None = None
    step: int | None = None
    schedule: str = "constant"
    steps: int = STEPS
    rate: float = 1.0  # over the best one
    tuned_for: str = "cosine"  # the schedule under which that is the best
    clip: float | None = None  # over the first gradient's norm
    plant: str | None = None
    log_every: int | None = 1


class Result(NamedTuple):
    loss: float  # at the end: on the validation samples, or on the full batch
    alarm: int | None  # the step at which the monitor warned that the run had broken


def cases(seed):
    """The seed picks each fault's step, and its schedule where that is free."""
    pick = random.Random(seed)

    def fault(kind, plant=None, **settings):
        return Case(kind, schedule=pick.choice(["constant", "cosine"]), plant=plant, **settings)

    def step():
        return pick.randrange(100, 600)

    return {
        **{f"healthy, {name}": Case(schedule=name) for name in SCHEDULES},
        "healthy, best constant rate": Case(tuned_for="constant"),
        "healthy, 200 steps": Case(schedule="cosine", steps=200),
        "healthy, loss every 10 steps": Case(schedule="cosine", log_every=10, clip=20),
        "healthy, no loss": Case(schedule="linear", log_every=None),
        "NaN in the forward pass": fault("non-finite", "nan", step=step()),
        "rate 1,000 times too high": Case("diverged", step=2, rate=1000),
        "rate jumps 300 times": fault("diverged", "jump", step=step()),
        "bad batch": fault("spike", "bad batch", step=step()),
        "bad batch, clipped": fault("spike", "bad batch", step=step(), clip=5),
        "shuffled targets": fault("not learning", "shuffle"),
        "rate 20 times too high, constant": Case("rate too high", rate=20, tuned_for="constant"),
        "rate 20 times too high, cosine": Case("rate too high", rate=20, schedule="cosine"),
        "rate 20 times too low, constant": Case("rate too low", rate=1 / 20, tuned_for="constant"),
        "rate 20 times too low, cosine": Case("rate too low", rate=1 / 20, schedule="cosine"),
        "64 training samples": fault("overfitting", "few samples"),
        "a layer's gradient is zero": fault("dead layer", "dead"),
        "a layer at 100 times the rate": fault("runaway layer", "runaway"),
        "clipping far too tight": fault("often clipped", clip=0.01),
    }


def train(problem, case, best_rates, seed, path=None):
    """Train, keeping a record if there is a path."""
    inputs, targets = problem.data()
    torch.manual_seed(seed)
    model = problem.build()
    pool = 64 if case.plant == "few samples" else SAMPLES - VALIDATION
    batches = VALIDATION + torch.randint(pool, (case.steps, problem.batch))
    scored, alarm = slice(VALIDATION), None
    if problem.is_full_batch:
        batches[:] = scored = VALIDATION + torch.arange(problem.batch)
    rate = best_rates[case.tuned_for] * case.rate
    optimizer = _optimizer(problem, case, model, rate, batches[0])
    peaks = [group["lr"] for group in optimizer.param_groups]

    @torch.no_grad()
    def validate():
        return problem.loss(model(inputs[scored]), targets[scored]).item()

    with (
        warnings.catch_warnings(record=True) as heard,
        nearone.Monitor(optimizer, path, model=model) as monitor,
    ):
        warnings.simplefilter("always", RuntimeWarning)
        for step, rows in enumerate(batches, 1):
            share = SCHEDULES[case.schedule]((step - 1) / case.steps)
            jump = 300 if case.plant == "jump" and step >= case.step else 1
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * share * jump
            outputs, wanted = model(inputs[rows]), targets[rows]
            if case.plant == "shuffle":
                wanted = wanted.roll(1, 0)
            elif case.plant == "bad batch" and step == case.step:
                outputs, wanted = 10 * outputs, wanted.roll(1, 0)
            elif case.plant == "nan" and step == case.step:
                outputs = outputs * math.nan
            loss = problem.loss(outputs, wanted)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if case.log_every and step % case.log_every == 0:
                monitor.log(loss=loss)
                if path and step % 40 == 0 and not problem.is_full_batch:
                    monitor.log(val_loss=validate())
            if not alarm and any("the run has broken" in str(each.message) for each in heard):
                alarm = step
    final = validate()
    return Result(final if math.isfinite(final) else math.inf, alarm)


def _optimizer(problem, case, model, rate, first_rows):
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    groups = [{"params": list(trained.values())}]
    if case.plant == "dead":
        trained[problem.layer].register_hook(torch.zeros_like)
    if case.plant == "runaway":
        layer = trained.pop(problem.layer)
        groups = [{"params": list(trained.values())}, {"params": [layer], "lr": 100 * rate}]
    limit = None
    if case.clip:
        inputs, targets = problem.data()
        problem.loss(model(inputs[first_rows]), targets[first_rows]).backward()
        limit = case.clip * math.hypot(*(p.grad.norm() for p in trained.values()))
    return nearone.AdamW(groups, lr=rate, max_grad_norm=limit)


def best_rate(problem, schedule):
    """The best of a grid with a factor 2 between rates.

    A constant rate does best well below a cosine's peak, so 1/20 of that peak may be no fault.
    """
    case = Case(schedule=schedule, tuned_for=schedule)
    rates = [0.001 * 2**power for power in range(9)]
    return min(rates, key=lambda rate: train(problem, case, {schedule: rate}, seed=0).loss)
