"""The one training loop."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from nearone.trials.sampling import batch_indices
from nearone.trials.trial import Trial
from nearone.workloads.models import require_a_gradient
from nearone.workloads.workload import Workload, trainable

Status = Literal["finished", "reached", "diverged", "stopped"]
Hook = Callable[[int, Tensor], object]

CHECK_EVERY = 16  # steps between progress reports, and between checks of a loss on an accelerator
# What a loss may raise at a NaN: from torch's checks, an `assert`, or NumPy's or Python's math.
NAN_ERRORS = (RuntimeError, ValueError, AssertionError, ArithmeticError)


@dataclass(frozen=True)
class Result:
    """How a trial ended.

    Attributes:
        status: "finished" all its steps, "reached" the target loss, "diverged", or was "stopped"
            through `Training.stop`.
        steps: how many it took.
        curve: (steps taken, loss) at each evaluation. The last loss of a diverged trial is inf.
    """

    trial: Trial
    status: Status
    steps: int
    curve: tuple[tuple[int, float], ...]

    @property
    def loss(self) -> float:
        """At the end: on the validation set if the workload has one, and inf if it diverged."""
        return self.curve[-1][1]

    @property
    def diverged(self) -> bool:
        return self.status == "diverged"

    @property
    def samples_used(self) -> int:
        """The samples that it trained on."""
        return self.steps * self.trial.batch_size


class Training:
    """A trial about to run, with its `model` and `optimizer`. `Runner` makes it, under the seed.

    `curve` and `steps` grow while it runs, for hooks to read.
    """

    def __init__(
        self, workload: Workload, trial: Trial, report: Callable[[int], object] | None = None
    ) -> None:
        self.workload, self.trial, self._report = workload, trial, report
        self.model = workload.build()
        self.optimizer = trial.build_optimizer(trainable(self.model))
        self.curve: list[tuple[int, float]] = []
        self.steps = 0
        self._status: Status | None = None

    def stop(self) -> None:
        """From a hook: end the run after this step."""
        self._status = self._status or "stopped"

    def run(self, before_step: Hook | None = None, after_step: Hook | None = None) -> Result:
        """Train. Each hook gets the step, counted from 0, and its batch's loss.

        `before_step` sees the weights θ_k with their gradient in `.grad`. `after_step` sees
        θ_(k+1), and any evaluation that was due.
        """
        if self.curve:
            raise ValueError("This training has run already. Each trial runs once.")
        if self.trial.eval_every:
            self._evaluate()
        with torch.enable_grad():
            self._loop(before_step, after_step)
        if self._status != "diverged" and (not self.curve or self.curve[-1][0] < self.steps):
            self._evaluate()
        return Result(self.trial, self._status or "finished", self.steps, tuple(self.curve))

    def _loop(self, before_step: Hook | None, after_step: Hook | None) -> None:
        workload, trial, optimizer = self.workload, self.trial, self.optimizer
        fetch, indices = workload.fetcher(), batch_indices(len(workload.dataset), trial)
        parameters = trainable(self.model)
        on_cpu = torch.device(workload.device).type == "cpu"
        scheduled = trial.schedule != "constant" or trial.warmup > 0
        while self._status is None and (step := self.steps) < trial.steps:
            due = step % CHECK_EVERY == 0
            loss = self._batch_loss(fetch(next(indices)))
            if loss is None or ((on_cpu or due) and not math.isfinite(loss.item())):
                self._diverge()
                return
            for parameter in parameters:  # faster than zero_grad on a small model
                parameter.grad = None
            if step or loss.requires_grad:
                loss.backward()
            if not step:
                require_a_gradient(parameter.grad for parameter in parameters)
            if scheduled:
                for group in optimizer.param_groups:
                    group["lr"] = trial.lr * trial.rate_factor(step)
            if before_step:
                before_step(step, loss.detach())
            optimizer.step()
            self.steps += 1
            if trial.eval_every and self.steps % trial.eval_every == 0:
                self._evaluate()
            if after_step:
                after_step(step, loss.detach())
            if due and self._report:
                self._report(self.steps)

    def _batch_loss(self, batch: Any) -> Tensor | None:
        """The batch's loss, or None if computing it raised because training has diverged."""
        try:
            return self.workload.loss_of(self.model, batch)
        except NAN_ERRORS as error:
            self._raise_unless_diverged(error, lambda model: self.workload.loss_of(model, batch))
            return None

    def _evaluate(self) -> None:
        samples, target = self.trial.eval_samples, self.trial.target_loss

        def loss_of(model: nn.Module) -> float:
            if self.trial.rough_above_target and target is not None:
                return self.workload.evaluate_against(model, samples, target)
            return self.workload.evaluate(model, samples)

        try:
            loss = loss_of(self.model)
        except NAN_ERRORS as error:
            self._raise_unless_diverged(error, loss_of)
            loss = math.inf
        if not math.isfinite(loss):
            self._diverge()
            return
        self.curve.append((self.steps, loss))
        if target is not None and loss <= target:
            self._status = "reached"

    def _raise_unless_diverged(
        self, error: Exception, attempt: Callable[[nn.Module], object]
    ) -> None:
        """An error from the loss counts as divergence only if an untrained model has none."""
        if not self.steps or isinstance(error, torch.OutOfMemoryError):
            raise error
        attempt(self.workload.build())

    def _diverge(self) -> None:
        self._status = "diverged"
        if self.curve and self.curve[-1][0] == self.steps:
            self.curve.pop()
        self.curve.append((self.steps, math.inf))
