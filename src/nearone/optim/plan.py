"""Decide which back end steps each parameter, and notice when that no longer holds.

Checking tensors in Python costs more than stepping a small model. So they are checked in full once,
and each later step only confirms that nothing has changed.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain, repeat
from operator import attrgetter, is_
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nearone.kernels import layout
from nearone.kernels.cpu.watch import CHANGED, MOVED, Watch
from nearone.kernels.gpu.transfers import is_capturing
from nearone.kernels.program import GRADIENT, Task
from nearone.optim import shards
from nearone.optim import state as states
from nearone.optim.entries import Entry, check_entry, entries_of
from nearone.optim.fused import FusedSet, can_fuse, picker, set_key
from nearone.optim.groups import Group, GroupTable, Reading
from nearone.optim.programs import WEIGHTS, Statistics, StepProgram

Gradients = list[Tensor | None]
States = defaultdict[Tensor, states.State]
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
    fresh: Sequence[Tensor] = ()
    """The parameters whose state was created for this step."""


def _members(groups: Sequence[Group], state: States) -> list[Any]:
    members: list[Any] = [*state]
    for group in groups:
        members.append(group)
        members += group["params"]
    return members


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
        self._sharded = any(map(shards.is_distributed, self.parameters))
        self._gradient_of = shards.local_gradient if self._sharded else attrgetter("grad")

    def start(self, groups: Sequence[Group], state: States) -> Work:
        """Check everything, and only then create the state that is missing."""
        if any(map(is_capturing, self.parameters[:1])):
            raise RuntimeError(
                "The optimizer cannot set itself up inside a CUDA graph's capture. Take one "
                "ordinary step first, with the same tensors and settings."
            )
        gradients = list(map(self._gradient_of, self.parameters))
        ready = [entry for entry in self.entries if self._is_ready(entry, state)]
        if self._observer:
            self._observer.planned(self.entries, self.groups)
        fresh = [entry.parameter for entry in ready if entry.parameter not in state]
        tasks = [self._task(entry, state, gradients[entry.position]) for entry in ready]
        dormant = set(range(len(self.entries))) - {entry.position for entry in ready}
        self._pick_dormant = picker(sorted(dormant)) if dormant else None

        # Tensors that share memory are stepped one after another, as torch does.
        shared = layout.overlapping([task.vectors.values() for task in tasks])
        self._in_order = {tasks[index].position for index in shared}
        sets: dict[Hashable, list[Task]] = defaultdict(list)
        unfused: list[Task] = []
        for task in tasks:
            fuses = self._fuses(task, gradients[task.position])
            (sets[set_key(task)] if fuses else unfused).append(task)
        self._eager = [self.entries[task.position] for task in unfused]

        fused_tasks = list(chain.from_iterable(sets.values()))
        held = self._held(groups, state)
        places = {id(item): place for place, item in enumerate(held)}
        addressed = (t for x in fused_tasks for t in (*x.vectors.values(), *x.counters.values()))
        tensors = {places[id(tensor)] for tensor in addressed if id(tensor) in places}
        self._watch = Watch(held, len(_members(groups, state)), sorted(tensors))
        self._fused = [FusedSet(part, gradients, self.groups) for part in sets.values()]
        return Work(
            gradients,
            self._fused,
            [(task, g) for task in unfused if (g := gradients[task.position]) is not None],
            fresh,
        )

    def confirm(
        self, groups: Sequence[Group], state: States, read: Callable[[Group], Reading]
    ) -> Work | None:
        """This step's work, or None if a new plan is needed."""
        found = self._watch.compare(self._held(groups, state))
        if found == CHANGED or (found == MOVED and not self._follow_weights()):
            return None
        if not self.groups.refresh(groups, read):
            return None
        gradients = list(map(self._gradient_of, self.parameters))
        if self._pick_dormant and not all(map(is_, self._pick_dormant(gradients), repeat(None))):
            return None
        for fused in self._fused:
            if not fused.take(gradients, self.parameters):
                return None
        work = Work(gradients, self._fused, [])
        for entry in self._eager:
            if (gradient := gradients[entry.position]) is None:
                continue
            self._check(entry, state)
            if not self._has_state(entry, state):
                return None
            task = self._task(entry, state, gradient)
            if self._fuses(task, gradient):
                return None
            work.eager.append((task, gradient))
        return work

    def _follow_weights(self) -> bool:
        """Some programs assign `p.data` at every step, and a new plan costs ten steps or more."""
        is_simple = len(self._fused) == 1 and not self._eager
        return is_simple and self._fused[0].follow_weights(self.parameters)

    def _held(self, groups: Sequence[Group], state: States) -> list[Any]:
        """The members, and then every value in the state."""
        held = _members(groups, state)
        try:
            held += chain.from_iterable(map(dict.values, state.values()))
        except TypeError:  # the user keeps something of their own there
            held += (x for own in state.values() if isinstance(own, dict) for x in own.values())
        if self._sharded:
            held += map(shards.local, tuple(held))
        return held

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

    def _fuses(self, task: Task, gradient: Tensor | None) -> bool:
        tracked = self._methods[task.group].tracked
        return not tracked and task.position not in self._in_order and can_fuse(task, gradient)
