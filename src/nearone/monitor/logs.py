"""The user's logged values, on their way to the row of their own step.

A loop may log its loss before the backward pass, between that and the step, or after the step, and
GradScaler may skip the step without a word. Two signs tell these apart: whether autograd has
recorded a forward pass since the latest step, and whether there is a gradient that no step has
taken.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from nearone.breakage import training_loss_name
from nearone.kernels.gpu.transfers import fetched
from nearone.torch_internals import autograd_node_count, version

Values = dict[str, float | Tensor]
_FORWARD_PASS = 8  # more operations than a loop spends on scaling its loss for the log


class _Undecided(NamedTuple):
    """Values logged while a gradient waited. They are the next step's if that takes it."""

    parameter: Tensor
    gradient: Callable[[], Tensor | None]
    values: Values


class Logs:
    def __init__(self) -> None:
        self._parameters: Sequence[Tensor] = ()
        self._watched: Tensor | None = None
        """A parameter that had a gradient at the latest step. It stands for all of them."""
        self._waiting: defaultdict[str, list[Any]] = defaultdict(list)
        """For each name, steps and values in turn."""
        self._undecided: list[_Undecided] = []
        self._early: dict[str, float] = {}
        """The names that are logged before the backward pass, with the size of a forward pass."""
        self._unconfirmed: dict[str, int] = {}
        """Those that may be of one evaluation with autograd on, with the step that will tell."""
        self.resume(0)

    def follow(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters

    def resume(self, step: int) -> None:
        """The latest row is from before a checkpoint, and may have any name."""
        self._start_row(step)
        self._row: dict[str, int] | None = None
        """The names in the latest row, each with autograd's count when it was logged."""

    def _start_row(self, step: int) -> None:
        self._step, self._row, self._was_skipped = step, {}, False
        self._nodes_at_step = autograd_node_count()
        self._spend_gradient()

    def _spend_gradient(self) -> None:
        if self._watched is None or self._watched.grad is None:
            self._watched = self._first_with_gradient()
        self.zeroed()

    def zeroed(self) -> None:
        """The present gradient waits for no step. It is remembered, and not kept alive."""
        gradient = None if self._watched is None else self._watched.grad
        self._spent = None if gradient is None else (weakref.ref(gradient), version(gradient))

    def stepped(self, step: int) -> None:
        own: list[Values] = []
        if undecided := self._undecided:
            is_taken = [x.gradient() is x.parameter.grad is not None for x in undecided]
            own = [x.values for x, taken in zip(undecided, is_taken, strict=True) if taken]
            self._undecided = [x for x, taken in zip(undecided, is_taken, strict=True) if not taken]
            self.settle()
        if self._unconfirmed:
            for name in [name for name, last in self._unconfirmed.items() if last <= step]:
                del self._early[name], self._unconfirmed[name]
        self._start_row(step)
        for values in own:
            self._put(values, self._nodes_at_step)

    def skipped(self) -> None:
        """A step has looked at the gradient, and was not taken."""
        self._was_skipped = True
        self._spend_gradient()

    def settle(self) -> None:
        """Values whose step was not taken fill the gaps in the latest row, and replace nothing."""
        while self._undecided:
            values = self._undecided.pop().values
            if self._row is not None:
                self._put({k: x for k, x in values.items() if k not in self._row}, 0)

    def add(self, values: Values) -> None:
        now = autograd_node_count()
        since_step, row = now - self._nodes_at_step, self._row
        waiting = self._with_waiting_gradient(since_step > 0)
        if since_step > 0:
            self._take_early(values, since_step, may_be_new=row is None and waiting is None)
        if waiting is not None:
            self._undecided.append(_Undecided(waiting, weakref.ref(waiting.grad), values))
            return
        # After a skipped step or another forward pass, the new loss is another batch's.
        if row:
            is_kept = {name: self._was_skipped or now - at > 1 for name, at in row.items()}
            values = {name: x for name, x in values.items() if not is_kept.get(name)}
        if row is not None or not self._was_skipped:
            self._put(values, now)

    def _take_early(self, values: Values, since_step: int, *, may_be_new: bool) -> None:
        """Move the values that come between a forward and a backward pass to the next row."""
        if may_be_new:
            least = min(since_step / 2, _FORWARD_PASS)
            if not training_loss_name(list(values)):
                self._unconfirmed |= dict.fromkeys(values.keys() - self._early, self._step + 2)
            self._early = dict.fromkeys(values, least) | self._early
        for name in self._early.keys() & values.keys():
            if since_step > self._early[name]:
                self._waiting[name] += self._step + 1, values.pop(name)
                if not may_be_new:
                    self._unconfirmed.pop(name, None)

    def has_waiting_gradient(self) -> bool:
        """Whether there is a gradient that no step has taken."""
        return self._with_waiting_gradient(autograd_node_count() > self._nodes_at_step) is not None

    def _with_waiting_gradient(self, has_run_forward: bool) -> Any:
        """A parameter that has one, or None."""
        watched, spent = self._watched, self._spent
        if watched is None or (gradient := watched.grad) is None:
            return self._first_with_gradient() if has_run_forward or watched is None else None
        if spent is None or spent[0]() is not gradient:
            return watched
        # A loop that zeroes its gradients in place has the same tensor at every step.
        return watched if has_run_forward and version(gradient) != spent[1] else None

    def _first_with_gradient(self) -> Tensor | None:
        return next((x for x in self._parameters if x.grad is not None), None)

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
