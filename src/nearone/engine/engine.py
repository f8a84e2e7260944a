"""One optimizer's steps, from its groups and its state to the back ends.

A step confirms the plan of the last one, or updates it, or makes a new one. Then it takes the
gradient's norm if it clips, computes Muon's directions if there are any, runs the tasks, and hands
their sums to a monitor if there is one.
"""

import math
import os
import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nearone.engine import clipping, directions, validator
from nearone.engine.groups import Configure, Group, GroupTable
from nearone.engine.observer import Observer
from nearone.engine.plan import Objects, Plan, States
from nearone.engine.routes import Routes, StalePlan
from nearone.engine.sharding import GivenParameters, Sharding, ZeroFinder, local_gradient
from nearone.engine.signals import DeferredSignals
from nearone.kernels.gpu.transfers import AsyncReader, is_capturing
from nearone.kernels.program import SCALE_COLUMN, KernelError
from nearone.kernels.reductions import MAX

usable_back_ends = {"cpu", "gpu"}
"""The compiled back ends that have not failed in this process. The GPU's also needs the validator,
which is compiled for the CPU."""
_ATTEMPTS = 5
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _renew_locks() -> None:
    """A thread that held one at a fork does not exist in the child."""
    for engine in _engines:
        engine.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


class _Passes(NamedTuple):
    """A plan, and the passes over its tasks that make a step."""

    plan: Plan
    aliased: set[int]
    """The indices of the tasks that share memory."""
    norms: Routes | None
    lookahead: Routes | None
    directions: list[list[directions.Direction]]
    step: Routes
    shared_counters: list[tuple[Tensor, Tensor]]
    is_one_call: bool
    """Whether the CPU's kernel is all that there is to a step."""


class Engine:
    """Runs one optimizer's steps, and keeps their `Plan`. It does not keep the optimizer alive."""

    def __init__(self, optimizer: object, *, takes_sparse: bool) -> None:
        self.lock = threading.RLock()
        """Held by each step, checkpoint and call of the monitor, so that threads take turns."""
        self.observer: Observer | None = None
        self.norm: float | Tensor | None = None
        """The gradient's norm at the last step, before clipping. None without `max_grad_norm`."""
        self.given_parameters, self.zero_finder = GivenParameters(), ZeroFinder(optimizer)
        self._passes: _Passes | None = None
        self._takes_sparse, self._late_norms = takes_sparse, AsyncReader()
        _engines.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """It is a cache, so a copy of its optimizer starts a new one."""
        return type(None), ()

    @property
    def plan(self) -> Plan | None:
        return self._passes and self._passes.plan

    def drop_plan(self) -> None:
        """The next step makes a new one. The tensors that only the plan held are freed now."""
        self._passes = None

    def set_observer(self, observer: Observer | None) -> None:
        """Take the observer's sums, with its current buffers, from the next step on."""
        with self.lock:
            self.observer, self._passes = observer, None

    def step(self, groups: Sequence[Group], state: States, configure: Configure) -> None:
        with self.lock:
            passes = self._passes
            if passes and not passes.plan.groups.refresh(groups, configure):
                passes = self._passes = None
            # The usual step is one native call, which no signal can interrupt.
            if passes and passes.is_one_call and not any(passes.plan.groups.tensors):
                objects = passes.plan.objects(groups, state)
                status = passes.step.validate_and_run_cpu(objects)
                if not status & validator.STALE:
                    passes.step.bump_version_counters(objects, status)
                    return
            with DeferredSignals():
                if self.observer and not state and only_creates_state(groups, self.zero_finder):
                    observer = self.observer
                    self.set_observer(None)
                    try:
                        self._plan_and_run(groups, state, configure)
                    finally:
                        self.set_observer(observer)
                else:
                    self._plan_and_run(groups, state, configure)

    def _plan_and_run(self, groups: Sequence[Group], state: States, configure: Configure) -> None:
        created: list[Tensor] = []
        """The parameters whose state was made for this step, and must go if it is not taken."""
        status = 0
        for attempt in range(_ATTEMPTS + 1):
            try:
                if self._passes is None:
                    # If other threads keep changing the tensors, torch operations need no check.
                    back_ends = frozenset(usable_back_ends if attempt < _ATTEMPTS else ())
                    plan = self._new_plan(groups, state, configure, back_ends)
                    passes = self._update_plan(plan, state, validator.NEW_GRADIENT, created)
                elif status:
                    passes = self._update_plan(self._passes.plan, state, status, created)
                else:
                    passes = self._passes
                self._run(passes, passes.plan.objects(groups, state), state, created)
                return
            except StalePlan as stale:
                status = stale.status
                if status & validator.CHANGED or attempt == _ATTEMPTS - 1:
                    self._discard_plan(state, created)
            except KernelError as error:
                self._discard_plan(state, created)
                _give_up_kernel(error)
            except Exception:
                if created:
                    self._discard_plan(state, created)
                raise
        raise AssertionError("A plan without kernels cannot be stale.")

    def _discard_plan(self, state: States, created: list[Tensor]) -> None:
        self._passes = None
        while created:
            state.pop(created.pop(), None)

    def _new_plan(
        self,
        groups: Sequence[Group],
        state: States,
        configure: Configure,
        back_ends: frozenset[str],
    ) -> Plan:
        self.zero_finder.stop()
        table = GroupTable(groups, configure)
        if self.observer or table.max_grad_norm is not None:
            needs_all = "a monitor" if self.observer else "max_grad_norm"
            self.given_parameters.refuse_hidden_shards(groups, needs_all)
        plan = Plan(groups, state, table, self.observer, back_ends)
        self._sharding = Sharding(plan.parameters, self.zero_finder.zero)
        if self.observer:
            self.observer.planning(plan.infos, table)
        return plan

    def _update_plan(
        self, plan: Plan, state: States, status: int, created: list[Tensor]
    ) -> _Passes:
        """Take in first gradients and moved weights. After an error there is no plan."""
        passes, self._passes = self._passes, None
        if any(map(is_capturing, plan.parameters[:1])):
            raise RuntimeError(
                "The optimizer cannot set itself up inside a CUDA graph's capture. Take one "
                "ordinary step first, with the same tensors and settings."
            )
        if status & validator.NEW_GRADIENT:
            plan.add_tasks(state, takes_sparse=self._takes_sparse, created=created)
        aliased = plan.aliased_tasks()
        if not passes or status & validator.NEW_GRADIENT or aliased != passes.aliased:
            step, clips = Routes(plan, aliased, "step"), plan.groups.max_grad_norm is not None
            muon = directions.by_kind(task.direction for task in plan.tasks)
            shared = [pair for task in plan.tasks for pair in task.shared_counters]
            passes = _Passes(
                plan,
                aliased,
                norms=Routes(plan, aliased, "norms") if clips else None,
                lookahead=Routes(plan, aliased, "lookahead") if muon else None,
                directions=muon,
                step=step,
                shared_counters=shared,
                is_one_call=step.is_one_call and not (clips or muon or shared or self.observer),
            )
        if plan.validator:  # without one, a plan serves for a single step
            plan.validator.accept_moves()
            self._passes = passes
        return passes

    def _run(self, passes: _Passes, objects: Objects, state: States, created: list[Tensor]) -> None:
        plan, norm, scale = passes.plan, None, None
        if passes.norms and plan.groups.max_grad_norm is not None:
            squares = passes.norms.run(objects)
            stays_on_gpu = passes.norms.is_on_one_gpu and not passes.norms.failure
            norm = clipping.total_norm(squares, self._sharding, stays_on_gpu=stays_on_gpu)
            scale = clipping.gradient_scale(norm.total, plan.groups.max_grad_norm)
        self.norm = norm and norm.total

        if isinstance(scale, float) and math.isnan(scale):
            if created:
                self._discard_plan(state, created)
            if self.observer:
                self.observer.skipped(objects[: len(plan.parameters)])
        else:
            if isinstance(scale, float):
                plan.groups.table[:, SCALE_COLUMN], scale = scale, None
            counts = [own.copy_(x.reshape(())).item() for x, own in passes.shared_counters]
            if passes.lookahead:
                passes.lookahead.run(objects, scale)
                directions.orthogonalize_all(passes.directions, gradients=objects)
            results = passes.step.run(objects, scale)
            created.clear()
            for (shared, own), count in zip(passes.shared_counters, counts, strict=True):
                shared.add_((own - count).to(shared))  # other processes may have added theirs
            if self.observer:
                self.observer.stepped(results, norm)

        for routes in passes.step, passes.norms, passes.lookahead:
            if routes and routes.failure:
                self._passes = None
                _give_up_kernel(routes.failure)
        if isinstance(self.norm, Tensor):
            clipping.warn_of_skips(self._late_norms.request(self.norm))
        elif self.norm is not None:
            clipping.warn_of_skips([self.norm])


def _give_up_kernel(error: KernelError) -> None:
    if error.back_end in usable_back_ends:
        usable_back_ends.difference_update({error.back_end, "gpu"})
        message = f"nearone: stepping with slower torch operations, since {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=2)


def only_creates_state(groups: Sequence[Group], finder: ZeroFinder) -> bool:
    """Whether all rates and gradients are 0.

    That is how torch.distributed.checkpoint steps a new optimizer, which is no step of the run.
    """
    rates = (torch.as_tensor(1.0 if (lr := group.get("lr")) is None else lr) for group in groups)
    if finder.zero or not all(rate.is_cpu and rate.item() == 0 for rate in rates):
        return False
    parameters = [parameter for group in groups for parameter in group["params"]]
    gradients = list(map(local_gradient, parameters))
    if all(gradient is None for gradient in gradients):
        return False
    moves = np.array([[float(g is not None and g.to_dense().any()) for g in gradients]])
    return not Sharding(parameters).combine(moves, [MAX]).any()
