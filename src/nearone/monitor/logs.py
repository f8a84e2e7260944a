"""The user's logged values, on their way to the row of their own step.

A loop may log its loss before the backward pass, between that and the step, or after the step, and
GradScaler may skip the step without a word. Two signs tell these apart: whether autograd has
recorded a forward pass since the latest step, and whether there is a gradient that no step has
taken.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from nearone.kernels.gpu.transfers import fetched
from nearone.torch_internals import autograd_node_count, version

Values = dict[str, float | Tensor]
_Mark = tuple[Callable[[], Tensor | None], int]
_FORWARD_PASS = 8  # more operations than a loop spends on scaling its loss for the log


def _mark(parameter: Tensor | None) -> _Mark | None:
    """By which to know its present gradient again, without keeping that alive."""
    gradient = None if parameter is None else parameter.grad
    return None if gradient is None else (weakref.ref(gradient), version(gradient))


class Logs:
    def __init__(self) -> None:
        self.parameter: Tensor | None = None
        """One that is being trained. Its gradient stands for all of them."""
        self._waiting: defaultdict[str, list[Any]] = defaultdict(list)
        """For each name, steps and values in turn."""
        self._undecided: list[tuple[Callable[[], Tensor | None], Values]] = []
        """Values logged while a gradient waited. They are the next step's if that takes it."""
        self._early: dict[str, float] = {}
        """The names that are logged before the backward pass, with the size of a forward pass."""
        self._taken: _Mark | None = None
        """The gradient that the latest step took."""
        self.resume(0)

    def resume(self, step: int) -> None:
        """The latest row is from before a checkpoint, and may have any name."""
        self._undecided.clear()
        self._start_row(step)
        self._taken = None
        self._row: dict[str, int] | None = None
        """The names in the latest row, each with autograd's count when it was logged."""

    def _start_row(self, step: int) -> None:
        self._step, self._row, self._was_skipped = step, {}, False
        self._nodes_at_step = autograd_node_count()
        self._taken = _mark(self.parameter)

    def stepped(self, step: int) -> None:
        own: list[Values] = []
        if self._undecided and self.parameter is not None:
            taken = self.parameter.grad
            own = [values for waiting, values in self._undecided if waiting() is taken is not None]
            self._undecided = [x for x in self._undecided if not (x[0]() is taken is not None)]
            self.settle()
        self._start_row(step)
        for values in own:
            self._put(values, self._nodes_at_step)

    def skipped(self) -> None:
        """A step has looked at the gradient, and was not taken."""
        self._was_skipped, self._taken = True, _mark(self.parameter)

    def settle(self) -> None:
        """Values whose step was not taken fill the gaps in the latest row, and replace nothing."""
        for _, values in self._undecided:
            if self._row is not None:
                self._put({k: x for k, x in values.items() if k not in self._row}, 0)
        self._undecided.clear()

    def add(self, values: Values) -> None:
        now = autograd_node_count()
        since_step, row = now - self._nodes_at_step, self._row
        gradient = self._waiting_gradient(since_step > 0)
        if since_step > 0:
            if row is None and gradient is None:
                least = min(since_step / 2, _FORWARD_PASS)
                self._early = dict.fromkeys(values, least) | self._early
            for name in self._early.keys() & values.keys():
                if since_step > self._early[name]:
                    self._waiting[name] += self._step + 1, values.pop(name)
        if gradient is not None:
            self._undecided.append((weakref.ref(gradient), values))
            return
        # After a skipped step or another forward pass, the new loss is another batch's.
        if row:
            is_kept = {name: self._was_skipped or at != now for name, at in row.items()}
            values = {name: x for name, x in values.items() if not is_kept.get(name)}
        if row is not None or not self._was_skipped:
            self._put(values, now)

    def has_waiting_gradient(self) -> bool:
        """Whether there is a gradient that no step has taken."""
        return self._waiting_gradient(autograd_node_count() > self._nodes_at_step) is not None

    def _waiting_gradient(self, has_run_forward: bool) -> Tensor | None:
        gradient = None if self.parameter is None else self.parameter.grad
        if gradient is None or self._taken is None or self._taken[0]() is not gradient:
            return gradient
        # A loop that zeroes its gradients in place has the same tensor at every step.
        return gradient if has_run_forward and version(gradient) != self._taken[1] else None

    def _put(self, values: Values, nodes: int) -> None:
        for name, value in values.items():
            self._waiting[name] += self._step, value
            if self._row is not None:
                self._row[name] = nodes

    def drain(self) -> Iterator[tuple[str, list[int], list[float]]]:
        """Each name that is waiting, with its steps and values."""
        waiting, self._waiting = self._waiting, defaultdict(list)
        for name, entries in waiting.items():
            yield name, entries[::2], fetched(entries[1::2])
