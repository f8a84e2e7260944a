"""Which tensors a step works on, as tables that native code can read.

Checking a tensor in Python costs more than stepping a small one. So each is checked in full once,
when it first has a gradient, and later steps only confirm that nothing has changed.
"""

from collections.abc import Mapping, MutableMapping, Sequence
from itertools import chain, compress, repeat
from operator import attrgetter, is_not
from typing import Any

import numpy as np
from torch import Tensor

from nearone.engine import sharding, validator
from nearone.engine.groups import Group, GroupTable
from nearone.engine.observer import Observer
from nearone.engine.parameters import check_parameter, parameters_of
from nearone.engine.state import State, check_state
from nearone.engine.tasks import NewTask, Task, make_task
from nearone.kernels import layout
from nearone.kernels.program import TASK, Ints, Program, TaskTables
from nearone.torch_internals import is_dtensor, local

States = MutableMapping[Tensor, State]
Objects = list[Any]
"""What one step finds in the optimizer, as a flat list; see `Plan.objects`."""

_GRADIENT = attrgetter("grad")


class Plan:
    """The tasks of a step and their tables, with one for each parameter that has had a gradient."""

    def __init__(
        self,
        groups: Sequence[Group],
        state: States,
        table: GroupTable,
        observer: Observer | None,
        back_ends: frozenset[str],
    ) -> None:
        """The validator is compiled for the CPU, so it has none unless "cpu" is a back end."""
        self.groups, self._observer, self._back_ends = table, observer, back_ends
        self.infos = list(parameters_of(groups))
        self.parameters = [info.parameter for info in self.infos]
        self.tasks: list[Task] = []
        empty = np.zeros(0, np.int64)
        self.tables = TaskTables(np.zeros(0, TASK), [], empty, empty, table.table)
        self._programs: dict[Program, int] = {}
        self._has_task = np.zeros(len(self.infos), bool)
        self._written = empty
        """Three numbers for each tensor that a step changes: its task, its slot and its bytes."""
        self._is_indirect = any(map(is_dtensor, self.parameters)) or not all(
            isinstance(own, dict) for own in state.values() if isinstance(own, Mapping)
        )
        self._places: dict[int, tuple[int, int]] = {}
        """By position, where a task's weights and its state are among the objects."""
        self._state_start = (2 + self._is_indirect) * len(self.infos) + len(groups)
        self.validator = validator.Validator(len(self.infos)) if "cpu" in back_ends else None
        if self.validator:
            members = chain.from_iterable([*group["params"], None] for group in groups)
            for place, member in enumerate(members, start=len(self.infos)):
                self.validator.expect_object(place, member)

    def objects(self, groups: Sequence[Group], state: States) -> Objects:
        """The gradients; each group's parameters and a None; the state's keys and values in turn.

        Native code reads only plain tensors and dicts. If there are DTensors or other mappings, it
        gets this process's parts and copies, and the weights' parts come before the state.
        """
        gradient_of = sharding.local_gradient if self._is_indirect else _GRADIENT
        objects: Objects = list(map(gradient_of, self.parameters))
        for group in groups:
            objects += group["params"]
            objects.append(None)
        if not self._is_indirect:
            objects += chain.from_iterable(state.items())
            return objects
        objects += map(local, self.parameters)
        for key, own in list(state.items()):
            is_mapping = isinstance(own, Mapping)
            objects += key, {name: local(x) for name, x in own.items()} if is_mapping else own
        return objects

    def tensors(self, task: Task, objects: Objects) -> list[Tensor]:
        """Those of a task at this step, in the order of its program's leaves."""
        weights, state = self._places[task.info.position]
        found = objects[state - 1 : state + 1]
        own = found[1] if state and found and found[0] is task.info.parameter else {}
        try:
            return task.tensors(objects[task.info.position], objects[weights], own)
        except KeyError:
            raise RuntimeError(
                f"Another thread removed the state of {task.info.name} during a step. "
                "Change the state only between steps."
            ) from None

    def add_tasks(self, state: States, *, takes_sparse: bool, created: list[Tensor]) -> None:
        """Plan the parameters that have a gradient and no task. All are checked first.

        Those whose state this creates are appended to `created`.
        """
        gradients = list(map(sharding.local_gradient, self.parameters))
        is_new = np.fromiter(map(is_not, gradients, repeat(None)), bool) & ~self._has_task
        infos = list(compress(self.infos, is_new.tolist()))
        for info in infos:
            check_parameter(info, gradients[info.position], takes_sparse=takes_sparse)
            if own := state.get(info.parameter):
                check_state(own, info.parameter, self.groups.options[info.group], info.name)
        new = []
        for info in infos:
            own, options = state.get(info.parameter, {}), self.groups.options[info.group]
            gradient = gradients[info.position]
            new.append(make_task(info, gradient, own, options, self._observer, self._back_ends))
            if own and info.parameter not in state:
                state[info.parameter] = own
                created.append(info.parameter)

        entries = {id(key): index for index, key in enumerate(list(state))}
        for parameter, position, group, _ in infos:
            weights = len(self.infos) + position + group
            if self._is_indirect:
                weights = self._state_start - len(self.infos) + position
            entry = entries.get(id(parameter))
            self._places[position] = (
                weights,
                0 if entry is None else self._state_start + 2 * entry + 1,
            )
        self._has_task |= is_new
        self._extend_tables(new)

    def _extend_tables(self, new: Sequence[NewTask]) -> None:
        old, rows = self.tables, []
        addresses: list[int] = []
        layouts: list[int] = []
        written: list[int] = []
        for task, tensors, loop_layout in new:
            (_, position, group, _), weights = task.info, tensors[1]
            first_slot = len(old.addresses) + len(addresses)
            program = self._programs.setdefault(task.program, len(self._programs))
            size = weights.numel() * (1 + weights.is_complex())
            layout_start = len(old.layouts) + len(layouts) if loop_layout else -1
            rows.append((program, group, position, size, first_slot, layout_start))
            layouts += loop_layout
            geometries = [layout.geometry(x) if layout.is_plain(x) else None for x in tensors]
            for index, (tensor, geometry) in enumerate(zip(tensors, geometries, strict=True)):
                length = geometry.extent * tensor.itemsize if geometry else 0
                addresses.append(tensor.data_ptr() if length else validator.NO_MEMORY)
                if index and length:
                    # On other devices an address may be a handle, so only equal ones surely meet.
                    length = length if tensor.is_cpu or tensor.is_cuda else 1
                    written += len(self.tasks), first_slot + index, length
            if self.validator:
                self._expect(
                    self.validator, task, list(zip(tensors, geometries, strict=True)), first_slot
                )
            self.tasks.append(task)
        self.tables = TaskTables(
            np.concatenate([old.rows, np.array(rows, TASK)]),
            list(self._programs),
            _extended(old.addresses, addresses),
            _extended(old.layouts, layouts),
            old.scalars,
        )
        self._written = _extended(self._written, written)
        if self.validator:
            self.validator.commit(self.tables.addresses)

    def _expect(
        self,
        check: validator.Validator,
        task: Task,
        expected: Sequence[validator.Expected],
        slot: int,
    ) -> None:
        """The tensors that the task itself holds cannot change, and need no check."""
        weights, state = self._places[task.info.position]
        check.expect_tensor(task.info.position, None, validator.GRADIENT, slot, expected[0])
        check.expect_tensor(weights, None, validator.WEIGHTS, slot + 1, expected[1])
        if state:
            check.expect_object(state - 1, task.info.parameter)
        for index, key in enumerate(task.others, start=2):
            if isinstance(key, str):
                check.expect_tensor(state, key, validator.STATE, slot + index, expected[index])

    def aliased_tasks(self) -> set[int]:
        """The indices of the tasks that write where another does. torch steps those in order."""
        tasks, slots, lengths = self._written.reshape(-1, 3).T
        return set(tasks[layout.overlapping(self.tables.addresses[slots], lengths)].tolist())


def _extended(table: Ints, numbers: list[int]) -> Ints:
    return np.concatenate([table, np.array(numbers, np.int64)])
