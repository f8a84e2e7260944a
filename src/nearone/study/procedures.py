"""What a study takes from one run. `score`, `observe` and `find_reference` go to `Runner.run`.

A full gradient is too costly for every step. So the steps are cut into consecutive ranges, the
strata, and one random step of each stands for it.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from time import process_time
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from nearone.monitor.monitor import Monitor
from nearone.theory import Measure
from nearone.trials import Training
from nearone.trials.training import NAN_ERRORS, Hook
from nearone.workloads.workload import trainable

_LOSS_READINGS = 5
Value = TypeVar("Value")


@dataclass(frozen=True)
class Outcome:
    """One run. Losses and measures are inf if it diverged.

    Attributes:
        seconds: the process time that it took.
        ends: the last step k of each stratum. The first two strata are steps 0 and 1.
        sums: each measure's sum over each stratum.
        variances: b‖g - ∇f‖² at one step of each stratum, which is unbiased for σ² there.
        constants: the paper's other constants, as this run realised them.
    """

    training_loss: float
    validation_loss: float | None
    seconds: float
    ends: Sequence[int] = ()
    sums: dict[Measure, list[float]] = field(default_factory=dict)
    variances: Sequence[float] = ()
    constants: dict[str, float] = field(default_factory=dict)

    def mean(self, measure: Measure, first: int, last: int) -> float:
        """Over steps `first` to `last`, which must begin and end a stratum."""
        if not self.sums:
            return math.inf
        strata = slice(self.ends.index(first - 1) + 1, self.ends.index(last) + 1)
        return math.fsum(self.sums[measure][strata]) / (last - first + 1)


@dataclass(frozen=True)
class Reference:
    """The θ* of the measures, with the training loss and ‖∇f‖ there and at the start."""

    weights: list[Tensor] = field(repr=False, compare=False)
    loss: float
    gradient_norm: float
    start_loss: float
    start_gradient_norm: float
    seconds: float = field(compare=False)


def score(training: Training, before_step: Hook | None = None) -> Outcome:
    """The losses, averaged over the last tenth of the run, as a constant rate leaves them noisy."""
    began = process_time()
    workload, trial = training.workload, training.trial
    due = {
        trial.steps - 1 - trial.steps * i // (10 * _LOSS_READINGS) for i in range(_LOSS_READINGS)
    }
    losses: list[float] = []
    held_out: list[float] = []

    def read() -> None:
        losses.append(workload.evaluate(training.model, trial.eval_samples, training=True))
        if workload.validation is not None:
            held_out.append(workload.evaluate(training.model, trial.eval_samples))

    def after_step(step: int, _: Tensor) -> None:
        if step in due:
            _or_stop(training, read)

    finished = training.run(before_step, after_step).status == "finished"
    if not finished or not all(map(math.isfinite, losses + held_out)):
        losses = held_out = [math.inf]
    validation = None if workload.validation is None else fmean(held_out)
    return Outcome(fmean(losses), validation, process_time() - began)


def stratum_ends(steps: int, count: int) -> list[int]:
    """About `count` strata, short at first, where the measures are largest and change most."""
    last = steps - 1
    if count >= steps:
        return list(range(steps))
    return sorted({1, last // 2, *(math.ceil(last * (i / count) ** 2) for i in range(count + 1))})


def sample_strata(ends: list[int], seed: int) -> list[int]:
    """One step from each stratum, drawn uniformly and independently of the batches."""
    back = np.random.default_rng([seed, 0, 1]).integers(np.diff(ends, prepend=-1))
    return [end - steps for end, steps in zip(ends, back.tolist(), strict=True)]


def observe(training: Training, reference: list[Tensor], full_gradients: int) -> Outcome:
    """`score`, and both measures against `reference`.

    The momentum measure is the monitor's, and exact. The gradient measure is an unbiased estimate.
    """
    began = process_time()
    trial, parameters = training.trial, trainable(training.model)
    target = [point.to(weights) for point, weights in zip(reference, parameters, strict=True)]
    ends = stratum_ends(trial.steps, full_gradients)
    lengths = np.diff(ends, prepend=-1)
    probed, boundaries = set(sample_strata(ends, trial.seed)), set(ends)
    totals = [0.0]  # of the momentum measure, at each boundary
    products: list[float] = []
    norms: list[float] = []
    variances: list[float] = []

    def before_step(step: int, _: Tensor) -> None:
        if step - 1 in boundaries:
            totals.append(monitor.measure("momentum", target) * step)
        if step in probed and (gradient := _or_stop(training, lambda: _full_gradient(training))):
            full = _flat(gradient)
            batch = _flat([torch.zeros_like(p) if p.grad is None else p.grad for p in parameters])
            products.append(full.dot(_flat(parameters) - _flat(target)).item())
            norms.append(full.norm().item())
            variances.append(trial.batch_size * (batch - full).square().sum().item())

    with Monitor(training.optimizer, level="full") as monitor:
        scored = score(training, before_step)
    if math.isfinite(scored.training_loss):
        totals.append(monitor.measure("momentum", target) * trial.steps)
        constants = monitor.constants(target) | {"G": max(norms)}
        if np.isfinite([*totals, *products, *variances, *constants.values()]).all():
            sums: dict[Measure, list[float]] = {
                "momentum": np.diff(totals).tolist(),
                "gradient": np.multiply(lengths, products).tolist(),
            }
            losses = scored.training_loss, scored.validation_loss
            return Outcome(*losses, process_time() - began, ends, sums, variances, constants)
    validation = None if scored.validation_loss is None else math.inf
    return Outcome(math.inf, validation, process_time() - began)


def find_reference(training: Training) -> Reference | None:
    """The weights at the end of the run, to serve as θ*. None if it diverges."""
    began, samples = process_time(), training.trial.eval_samples

    def loss_and_gradient_norm() -> tuple[float, float]:
        loss = training.workload.evaluate(training.model, samples, training=True)
        return loss, _flat(_full_gradient(training)).norm().item()

    start = loss_and_gradient_norm()
    if training.run().diverged:
        return None
    weights = [parameter.detach().cpu() for parameter in trainable(training.model)]
    return Reference(weights, *loss_and_gradient_norm(), *start, process_time() - began)


def _full_gradient(training: Training) -> list[Tensor]:
    return training.workload.gradient(training.model, training.trial.eval_samples)


def _flat(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([tensor.detach().flatten() for tensor in tensors]).cpu().double()


def _or_stop(training: Training, reading: Callable[[], Value]) -> Value | None:
    """Stop the run if the loss raises. The final evaluation tells a bug from divergence."""
    try:
        return reading()
    except torch.OutOfMemoryError:
        raise
    except NAN_ERRORS:
        training.stop()
        return None
