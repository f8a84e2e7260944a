"""`Trial`: the settings of one training run, as plain data."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from torch.optim.optimizer import ParamsT

from nearone.optim.adam import Adam, AdamW
from nearone.optim.classic import SGD, Adagrad, RMSprop
from nearone.optim.relatives import AdaBelief, AdaFom, GenericAdam, Padam, Yogi
from nearone.workloads.workload import check_count

Schedule = Literal["constant", "linear"]
Sampling = Literal["epochs", "independent"]

OPTIMIZERS: dict[str, Callable[..., torch.optim.Optimizer]] = {
    kind.__name__: kind
    for kind in (Adam, AdamW, SGD, RMSprop, Adagrad, Yogi, AdaBelief, Padam, AdaFom, GenericAdam)
}


@dataclass(frozen=True, kw_only=True)
class Trial:
    """One run. Vary it with `dataclasses.replace`.

    Args:
        lr: the rate, before the schedule.
        steps: the most steps it takes, and the length of the schedule.
        batch_size: the samples in every batch.
        optimizer: the name of one of nearone's optimizers.
        betas: None leaves them to the optimizer.
        keywords: the optimizer's other arguments, such as `weight_decay` or `lr_power`.
        schedule: "linear" decays the rate to zero at `steps`.
        warmup: the first steps, over which the rate rises linearly.
        seed: fixes the initial weights, the batches and all else that is random.
        sampling: "epochs" goes through the data in a new order each time. "independent" draws
            every sample with replacement, as the paper assumes.
        eval_every: the steps between evaluations, which then start at step 0. The last step is
            always evaluated.
        eval_samples: evaluate on at most this many samples, always the same; None is all.
        target_loss: stop at the first evaluation that is at or below it.
        rough_above_target: cut an evaluation short once its loss is clearly above `target_loss`.
    """

    lr: float
    steps: int
    batch_size: int
    optimizer: str = "Adam"
    betas: tuple[float, float] | None = None
    keywords: Mapping[str, Any] = field(default_factory=dict, hash=False)
    schedule: Schedule = "constant"
    warmup: int = 0
    seed: int = 0
    sampling: Sampling = "epochs"
    eval_every: int | None = None
    eval_samples: int | None = 4096
    target_loss: float | None = None
    rough_above_target: bool = False

    def __post_init__(self) -> None:
        for name, least in {"steps": 1, "batch_size": 1, "warmup": 0, "seed": 0}.items():
            check_count(name, getattr(self, name), least)
        for name in "eval_every", "eval_samples":
            if getattr(self, name) is not None:
                check_count(name, getattr(self, name))
        _check_choice("optimizer", self.optimizer, tuple(OPTIMIZERS))
        _check_choice("schedule", self.schedule, get_args(Schedule))
        _check_choice("sampling", self.sampling, get_args(Sampling))
        if not 0 <= self.lr < math.inf:
            raise ValueError(f"lr must be finite and at least 0, got {self.lr}.")
        if self.warmup >= self.steps:
            raise ValueError(f"warmup ({self.warmup}) must be fewer steps than {self.steps}.")
        if self.target_loss is not None and (not self.eval_every or math.isnan(self.target_loss)):
            raise ValueError("target_loss must be a number, with eval_every to say when to check.")
        if twice := {"lr", "betas"} & self.keywords.keys():
            raise ValueError(f"Give {' and '.join(sorted(twice))} directly, not among keywords.")
        if self.betas and self.optimizer_default("betas") is None:
            raise ValueError(f"{self.optimizer} has no betas. Leave them out.")

    @property
    def arguments(self) -> dict[str, Any]:
        """All that the optimizer is given besides the parameters."""
        return {"lr": self.lr, **({"betas": self.betas} if self.betas else {}), **self.keywords}

    def optimizer_default(self, argument: str) -> Any:
        """The default of one of the optimizer's arguments. None if it has no such argument."""
        parameter = inspect.signature(OPTIMIZERS[self.optimizer]).parameters.get(argument)
        return None if parameter is None else parameter.default

    def build_optimizer(self, parameters: ParamsT) -> torch.optim.Optimizer:
        return OPTIMIZERS[self.optimizer](parameters, **self.arguments)

    def rate_factor(self, step: int) -> float:
        """What multiplies `lr` at a step, counted from 0."""
        if step < self.warmup:
            return (step + 1) / self.warmup
        if self.schedule == "constant":
            return 1.0
        return max(self.steps - step, 0) / (self.steps - self.warmup)


def _check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"There is no {name} {value!r}. Choose from {', '.join(choices)}.")
