"""`Advice`: settings to train with, and how sure they are."""

import math
import textwrap
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Literal

import torch
from torch.optim.lr_scheduler import LambdaLR
from torch.optim.optimizer import ParamsT

from nearone.trials import Trial
from nearone.tuning.probes import Sweep, rounded
from nearone.workloads.workload import check_count

Confidence = Literal["high", "medium", "low"]

_MAX_BATCH_RATIO = 16  # advice scaled further than this has low confidence


@dataclass(frozen=True)
class Advice:
    """An estimate of the best rate for one run. Print it to read it, or `build` the optimizer.

    Attributes:
        trial: the advised run, which a `Runner` can take as it is.
        low, high: the rates around `lr` whose probes were worse on every seed, corrected for the
            length of the run as `lr` is. None where no probe was.
        confidence: "high" if two seeds put the best rate at about the same place between worse
            ones. Otherwise `notes` says why not.
        judged_on: "validation", or "training" for a workload without a validation set.
        samples_used: what all probes trained on, whether now or in an earlier search.
        sweeps: the probes.
    """

    trial: Trial
    low: float | None
    high: float | None
    confidence: Confidence
    notes: tuple[str, ...]
    judged_on: str
    samples_used: int
    sweeps: tuple[Sweep, ...] = field(repr=False)

    @property
    def lr(self) -> float:
        return self.trial.lr

    @property
    def betas(self) -> tuple[float, float] | None:
        """The optimizer's defaults, unless others were given. None if it has no betas."""
        return self.trial.betas or self.trial.optimizer_default("betas")

    @property
    def steps(self) -> int:
        return self.trial.steps

    @property
    def batch_size(self) -> int:
        return self.trial.batch_size

    def build(self, parameters: ParamsT) -> tuple[torch.optim.Optimizer, LambdaLR]:
        """The optimizer and its scheduler. Call `scheduler.step()` after each step."""
        optimizer = self.trial.build_optimizer(parameters)
        # A plain function, unlike a method, leaves the scheduler's state_dict plain data.
        return optimizer, LambdaLR(optimizer, lambda step: self.trial.rate_factor(step))

    def for_batch_size(self, batch_size: int) -> "Advice":
        """The same samples in batches of another size, without new probes.

        For a batch k times as large the rate grows by √k (by k for SGD), and the steps fall by k.
        """
        check_count("batch_size", batch_size)
        trial, ratio = self.trial, batch_size / self.batch_size
        if ratio == 1:
            return self
        growth = ratio if trial.optimizer == "SGD" else math.sqrt(ratio)
        steps = max(round(trial.steps / ratio), 1)
        warmup = trial.warmup * steps // trial.steps
        lr = rounded(trial.lr * growth)
        is_far = max(ratio, 1 / ratio) > _MAX_BATCH_RATIO
        note = (
            f"Carried from batches of {trial.batch_size:,} by a scaling rule, not probed. The rule "
            "holds below the critical batch size; beyond it this rate is too high."
        )
        return replace(
            self,
            trial=replace(trial, lr=lr, batch_size=batch_size, steps=steps, warmup=warmup),
            low=self.low and rounded(self.low * growth),
            high=self.high and rounded(self.high * growth),
            confidence="low" if is_far or self.confidence == "low" else "medium",
            notes=(*self.notes, note),
        )

    @property
    def code(self) -> str:
        """Lines to paste, which do what `build` does."""
        trial = self.trial
        arguments = ", ".join(f"{name}={value!r}" for name, value in trial.arguments.items())
        factor = "1.0"
        if trial.schedule == "linear":
            factor = f"max({trial.steps} - k, 0) / {trial.steps - trial.warmup}"
        if trial.warmup:
            factor = f"min((k + 1) / {trial.warmup}, {factor})"
        return (
            f"optimizer = nearone.{trial.optimizer}(model.parameters(), {arguments})\n"
            f"scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: {factor})\n"
            "# Call scheduler.step() after each optimizer.step()."
        )

    @property
    def headline(self) -> str:
        decay = "decayed linearly to 0" if self.trial.schedule == "linear" else "held constant"
        if self.trial.warmup:
            decay = f"warmed up over {self.trial.warmup:,} steps and then {decay}"
        return (
            f"Rate {self.lr:g} (estimate), {decay} over {self.steps:,} steps of "
            f"{self.batch_size:,} samples, for the {self.judged_on} loss."
        )

    @property
    def remarks(self) -> list[str]:
        """How sure it is and what it cost, in sentences."""
        limits = {"above": self.low, "below": self.high}
        where = " and ".join(f"{side} {rate:g}" for side, rate in limits.items() if rate)
        placed = f" The probes put the best rate {where}." if where else ""
        probes = sum(len(sweep.results) for sweep in self.sweeps)
        share = self.samples_used / (self.steps * self.batch_size)
        cost = f"{probes} probes trained on {self.samples_used:,} samples, {share:.0%} of one run."
        return [f"Confidence: {self.confidence}.{placed}", *self.notes, cost]

    def __str__(self) -> str:
        sentences = (textwrap.fill(text, 100) for text in (self.headline, *self.remarks))
        return "\n".join([*sentences, "", self.code])

    def _repr_html_(self) -> str:
        """For notebooks. The report is a layer above this one, so it loads only now."""
        return str(import_module("nearone.report.advice").notebook_html(self))
