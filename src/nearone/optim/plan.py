"""Decide which back end steps each parameter, and notice when that no longer holds.

Checking tensors in Python costs more than stepping a small model. So they are checked in full once,
and each later step only confirms that nothing has changed.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nearone.kernels import layout
from nearone.kernels.cpu.watch import CHANGED, MISSING, MOVED, UNWATCHED
from nearone.kernels.gpu.transfers import is_capturing
from nearone.kernels.program import GRADIENT, Task
from nearone.optim import shards
from nearone.optim import state as states
from nearone.optim.entries import Entry, check_entry, entries_of
from nearone.optim.fused import FusedSet, can_fuse, set_key
from nearone.optim.groups import Group, GroupTable, Reading
from nearone.optim.guard import Gradients, Guard, States
from nearone.optim.programs import WEIGHTS, Statistics, StepProgram

Results = list[tuple[NDArray[np.intp], Any]]
"""For each back end, the positions of its parameters and a row of results for each."""


class Observer(Protocol):
    """A monitor, as the step sees it."""

    @property
    def statistics(self) -> Statistics: ...

    def planned(self, entries: Sequence[Entry], groups: GroupTable) -> None:
        """Called with all the parameters when they may have changed, before any tensor does."""

    def vectors(self, entry: Entry) -> Mapping[str, Tensor]:
        """The observer's own vectors for a parameter, laid out like it."""

    def stepped(self, results: Results) -> None:
        """The rows are overwritten by the next step."""

    def skipped(self, gradients: Gradients) -> None: ...


class Work(NamedTuple):
    """What one step has to do, with everything checked."""

    gradients: Gradients
    fused: list[FusedSet]
    eager: list[tuple[Task, Tensor]]
    lacks_gradients: bool
    """Whether some fused tensor sits this step out."""
    fresh: Sequence[Tensor] = ()
    """The parameters whose state was created for this step."""


class Plan:
    """One arrangement of an optimizer's tensors. Call `start` once, then `confirm` at each step."""

    def __init__(
        self,
        groups: Sequence[Group],
        read: Callable[[Group], Reading],
        observer: Observer | None,
        *,
        takes_sparse: bool,
        zero: shards.Zero | None,
    ) -> None:
        self.groups = GroupTable(groups, read)
        self.entries = list(entries_of(groups))
        self.parameters = [entry.parameter for entry in self.entries]
        self._methods = [reading.method for reading in self.groups.readings]
        self._observer, self._takes_sparse = observer, takes_sparse
        self.spread = shards.Spread(self.parameters, zero)
        if observer or self.groups.max_grad_norm is not None:
            shards.refuse_hidden_shards(
                self.parameters, "a monitor" if observer else "max_grad_norm"
            )

    def start(self, groups: Sequence[Group], state: States) -> Work:
        """Check everything, and only then create the state that is missing."""
        if any(map(is_capturing, self.parameters[:1])):
            raise RuntimeError(
                "The optimizer cannot set itself up inside a CUDA graph's capture. Take one "
                "ordinary step first, with the same tensors and settings."
            )
        gradients = list(map(shards.local_gradient, self.parameters))
        ready = [entry for entry in self.entries if self._is_ready(entry, state)]
        if self._observer:
            self._observer.planned(self.entries, self.groups)
        self._in_order: set[int] = set()
        self._eager: set[int] = set()
        sets, unfused, fresh = self._arrange(ready, state, gradients)
        fused = list(chain.from_iterable(sets))
        self._guard = Guard(groups, state, self.parameters, gradients, fused)
        addresses = np.split(self._guard.gradient_addresses, list(accumulate(map(len, sets))))
        self._fused = [FusedSet(*part, self.groups) for part in zip(sets, addresses, strict=False)]
        positions = {task.position for task in fused}
        self._outside = [entry for entry in self.entries if entry.position not in positions]
        self._late_allowance = len(ready)
        return Work(
            gradients,
            self._fused,
            _with_gradients(unfused, gradients),
            any(gradients[position] is None for position in positions),
            fresh,
        )

    def confirm(
        self, groups: Sequence[Group], state: States, read: Callable[[Group], Reading]
    ) -> Work | None:
        """This step's work, or None if a new plan is needed."""
        gradients, found = self._guard.look(groups, state)
        if found == CHANGED or (found & MOVED and not self._follow_weights()):
            return None
        if not self.groups.refresh(groups, read):
            return None
        work = Work(gradients, self._fused, [], found & MISSING != 0)
        return self._with_the_rest(work, state) if found & UNWATCHED else work

    def _with_the_rest(self, work: Work, state: States) -> Work | None:
        """Check in full, and add, the parameters that have a gradient and no fused task.

        Those that get their first gradient late are arranged anew at each step, until that has cost
        as much as a new plan. A plan for each arrival would take quadratic time.
        """
        gradients = work.gradients
        ready = [entry for entry in self._outside if gradients[entry.position] is not None]
        late = [entry.parameter for entry in ready if entry.position not in self._eager]
        # A card's set-up is never put off, since the next step may be captured in a graph.
        if len(late) > self._late_allowance or any(parameter.is_cuda for parameter in late):
            return None
        if self._guard.shares_memory(shards.local(entry.parameter) for entry in ready):
            return None
        for entry in ready:
            self._check(entry, state)
        sets, unfused, fresh = self._arrange(ready, state, gradients)
        self._late_allowance -= max(len(late), sum(map(len, sets)))
        fused = list(work.fused)
        for tasks in sets:
            addresses = np.array([g.data_ptr() for _, g in _with_gradients(tasks, gradients)])
            fused.append(FusedSet(tasks, addresses, self.groups))
        return work._replace(fused=fused, eager=_with_gradients(unfused, gradients), fresh=fresh)

    def _arrange(
        self, ready: Sequence[Entry], state: States, gradients: Gradients
    ) -> tuple[list[list[Task]], list[Task], list[Tensor]]:
        """The tasks of each fused call, the eager tasks, and the parameters that had no state."""
        fresh = [entry.parameter for entry in ready if entry.parameter not in state]
        tasks = [self._task(entry, state, gradients[entry.position]) for entry in ready]
        # Tensors that share memory are stepped one after another, as torch does.
        shared = layout.overlapping([task.vectors.values() for task in tasks])
        self._in_order |= {tasks[index].position for index in shared}
        sets: dict[Hashable, list[Task]] = defaultdict(list)
        unfused: list[Task] = []
        for task in tasks:
            (sets[set_key(task)] if self._fuse(task, gradients) else unfused).append(task)
        self._eager |= {task.position for task in unfused}
        return list(sets.values()), unfused, fresh

    def _follow_weights(self) -> bool:
        """Some programs assign `p.data` at every step, and a new plan costs ten steps or more."""
        if self._eager or len(self._fused) != 1 or self._fused[0].card:
            return False
        return self._guard.follow_weights(self._fused[0].step.move_first_vectors)

    def _check(self, entry: Entry, state: States) -> None:
        check_entry(entry, takes_sparse=self._takes_sparse)
        method = self._methods[entry.group]
        states.check(state.get(entry.parameter, {}), entry.parameter, method, entry.name)

    def _has_state(self, entry: Entry, state: States) -> bool:
        method = self._methods[entry.group]
        return states.is_complete(state.get(entry.parameter, {}), entry.parameter, method)

    def _is_ready(self, entry: Entry, state: States) -> bool:
        """Parameters that only lack a gradient for now are planned too, ready for its return."""
        has_gradient = entry.parameter.grad is not None
        if not (has_gradient or (entry.parameter.requires_grad and self._has_state(entry, state))):
            return False
        try:
            self._check(entry, state)
        except (RuntimeError, TypeError, ValueError):
            if has_gradient:
                raise
            return False
        return True

    def _task(self, entry: Entry, state: States, gradient: Tensor | None) -> Task:
        parameter, method = entry.parameter, self._methods[entry.group]
        own = state.get(parameter, {})
        counters = states.complete(
            own, parameter, method, self.groups.settings(entry.group, parameter.device)
        )
        if own:
            state[parameter] = own
        vectors = {WEIGHTS: parameter, **{key: own[key] for key in method.rule.initial_state()}}
        vectors = {key: shards.local(vector) for key, vector in vectors.items()}
        if self._observer:
            vectors |= self._observer.vectors(entry)
        typed = {GRADIENT: parameter if gradient is None else gradient, **vectors}
        dtypes = tuple((key, tensor.dtype.to_real()) for key, tensor in typed.items())
        program = StepProgram(method, dtypes, self._observer.statistics if self._observer else None)
        return Task(program, vectors, counters, entry.group, entry.position)

    def _fuse(self, task: Task, gradients: Gradients) -> bool:
        """Whether the task can be fused, if need be with a copy put in its gradient's place."""
        if self._methods[task.group].tracked or task.position in self._in_order:
            return False
        gradient, weights = gradients[task.position], task.vectors[WEIGHTS]
        if can_fuse(task, gradient):
            return True
        if gradient is None or not layout.is_plain(gradient) or not can_fuse(task, None):
            return False
        gradients[task.position] = layout.relaid(gradient, weights.shape, weights.stride())
        return can_fuse(task, gradients[task.position])


def _with_gradients(tasks: Sequence[Task], gradients: Gradients) -> list[tuple[Task, Tensor]]:
    return [(task, g) for task in tasks if (g := gradients[task.position]) is not None]
