"""Send each of a plan's tasks down one of three routes: the CPU's kernel, a GPU's, or torch's."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, Literal

import numpy as np
from torch import Tensor

from nearone.engine import validator
from nearone.engine.observer import Results
from nearone.engine.plan import Objects, Plan
from nearone.engine.stages import norm_program
from nearone.engine.tasks import Task
from nearone.kernels.cpu.batch import CpuBatch
from nearone.kernels.gpu import batch as gpu
from nearone.kernels.gpu.self_check import check_once
from nearone.kernels.program import SCALE_COLUMN, KernelError, Program
from nearone.kernels.torch_ops import run as torch_ops
from nearone.kernels.torch_ops.run import Operands
from nearone.kernels.torch_ops.sparse import run_sparse
from nearone.torch_internals import increment_versions

Purpose = Literal["norms", "lookahead", "step"]
"""The passes of a step, in order. The first is for clipping, and the second for Muon."""


class StalePlan(Exception):
    """The tensors are not as planned. Nothing has changed."""

    def __init__(self, status: int) -> None:
        self.status = status


class Routes:
    """One pass over a plan's tasks."""

    def __init__(self, plan: Plan, aliased: Collection[int], purpose: Purpose) -> None:
        """The tasks whose indices are `aliased` share memory, and are taken one at a time."""
        self._plan, self._groups = plan, plan.groups
        self._norms, self._is_step = purpose == "norms", purpose == "step"
        self.failure: KernelError | None = None
        """Why a GPU's tasks had to take torch's route in the middle of a step."""
        self._programs = programs = _programs(plan, purpose)
        tables = plan.tables._replace(programs=[programs.get(x, x) for x in plan.tables.programs])
        # They are taken in the parameters' order. One that is listed twice has one norm.
        shared = sorted(aliased, key=lambda index: plan.tasks[index].info.position)
        if self._norms:
            shared = list(
                {id(plan.tasks[index].info.parameter): index for index in shared}.values()
            )
        on_cpu: list[int] = []
        on_gpus: dict[Hashable, list[int]] = defaultdict(list)
        in_torch: dict[Hashable, list[Task]] = defaultdict(list)
        for index in [*(i for i in range(len(plan.tasks)) if i not in aliased), *shared]:
            task = plan.tasks[index]
            if task.program not in programs:
                continue
            if task.back_end == "cpu":
                on_cpu.append(index)
            elif index in aliased:
                in_torch[index].append(task)
            elif task.back_end == "gpu":
                on_gpus[task.device, task.program.dtypes, len(task.program.counters)].append(index)
            else:
                in_torch[task.program, task.info.group, task.device].append(task)

        infos = (plan.tasks[i].info for indices in (on_cpu, *on_gpus.values()) for i in indices)
        self._by_address = {info.position: info.parameter for info in infos}
        self._in_torch = list(in_torch.values())
        self._gpus: list[tuple[gpu.GpuBatch, list[int]]] = []
        for indices in on_gpus.values():
            own = tables._replace(rows=tables.rows[indices])
            batch = gpu.GpuBatch(own, plan.tasks[indices[0]].device)
            check_once(batch, own)
            self._gpus.append((batch, indices))
        self._cpu = None
        if on_cpu:
            own = tables._replace(rows=tables.rows[on_cpu])
            self._cpu = CpuBatch(own, serial_count=len(set(shared).intersection(on_cpu)))
        self.validate_and_run_cpu: Callable[[Objects], int] = lambda _: validator.NO_GRADIENT
        """Checks the tensors and, unless they are STALE, runs the CPU's kernel. Gives a status."""
        if plan.validator:
            call = (self._cpu.function, self._cpu.job.ctypes.data) if self._cpu else ()
            self.validate_and_run_cpu = plan.validator.checked_call(*call)
        self.is_one_call = bool(self._cpu) and not (self._gpus or self._in_torch)
        devices = {batch.device for batch, _ in self._gpus}
        self.is_on_one_gpu = len(devices) == 1 and not (self._cpu or self._in_torch)

    def run(self, objects: Objects, scale: Tensor | None = None) -> Results:
        """Raises `StalePlan` before any change. `scale` overrides the groups' gradient scale."""
        # A GPU's launch lets other threads run, so the memory that it will use is held here.
        held = list(self._storages(objects)) if self._gpus else None
        if self._cpu and any(self._groups.tensors):
            self._groups.read_back()
        if (status := self.validate_and_run_cpu(objects)) & validator.STALE:
            raise StalePlan(status)
        results: Results = [(self._cpu.positions, self._cpu.results)] if self._cpu else []
        for batch, indices in self._gpus:
            results += self._run_on_gpu(batch, indices, objects, scale)
        for tasks in self._in_torch:
            results += self._run_in_torch(tasks, objects)
        del held
        if self._is_step:
            self.bump_version_counters(objects, status)
        return results

    def bump_version_counters(self, objects: Objects, status: int) -> None:
        """Kernels write through raw pointers, and autograd must refuse a backward pass after."""
        written = self._by_address
        if status & validator.NO_GRADIENT:
            written = {
                position: x for position, x in written.items() if objects[position] is not None
            }
        increment_versions(list(written.values()))

    def _storages(self, objects: Objects) -> Iterator[Any]:
        try:
            for _, indices in self._gpus:
                for task in map(self._plan.tasks.__getitem__, indices):
                    if objects[task.info.position] is not None:
                        yield from map(Tensor.untyped_storage, self._plan.tensors(task, objects))
        except (LookupError, TypeError, RuntimeError):
            raise StalePlan(validator.CHANGED) from None

    def _run_on_gpu(
        self, batch: gpu.GpuBatch, indices: Sequence[int], objects: Objects, scale: Tensor | None
    ) -> Results:
        try:
            batch.run(() if self._norms else self._groups.tensors, scale)
        except KernelError as error:
            self.failure = error
            if scale is not None:
                self._groups.table[:, SCALE_COLUMN] = scale.item()
                if scale.isnan():
                    return []
            return [x for i in indices for x in self._run_in_torch([self._plan.tasks[i]], objects)]
        try:
            return [(batch.positions, batch.combine())]
        except KernelError as error:
            if self._norms:
                raise
            self.failure = error  # the step is whole, and only its sums are lost
            return []

    def _run_in_torch(self, tasks: Sequence[Task], objects: Objects) -> Results:
        """The tasks share their program, their group and their device."""
        program, group = self._programs[tasks[0].program], tasks[0].info.group
        options, scalars = self._groups.options[group], self._groups.scalars(group, tasks[0].device)
        count, operands = len(program.dtypes), []
        for task in tasks:
            if objects[task.info.position] is not None:
                tensors = self._plan.tensors(task, objects)
                operands.append(Operands(task.info.position, tensors[:count], tensors[count:]))
        if self._norms:
            return _measure_in_torch(program, operands)
        dense, results = [], []
        skips_zeros = options.ignores_zeros and not program.terms
        for each in operands:
            gradient, *others = each.vectors
            if not gradient.is_sparse:
                dense.append(each)
            elif skips_zeros and not options.differentiable:
                run_sparse(program, scalars, each)
            else:
                dense.append(each._replace(vectors=[gradient.to_dense(), *others]))
        if dense:
            rows = torch_ops.run(program, scalars, dense, differentiable=options.differentiable)
            results.append((np.array([each.position for each in dense]), rows))
        return results


def _programs(plan: Plan, purpose: Purpose) -> dict[Program, Program]:
    """What the pass runs in place of each step's program. It leaves the other tasks out."""
    if purpose == "lookahead":
        return {task.program: task.direction.lookahead for task in plan.tasks if task.direction}
    steps = plan.tables.programs
    return {x: norm_program(x.dtypes[0]) if purpose == "norms" else x for x in steps}


def _measure_in_torch(program: Program, operands: Sequence[Operands]) -> Results:
    gradients = [x.vectors[0] for x in operands]
    gradients = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    tasks = [Operands(0, [gradient], []) for gradient in gradients]
    return [(np.array([x.position for x in operands], int), torch_ops.run(program, [], tasks))]
