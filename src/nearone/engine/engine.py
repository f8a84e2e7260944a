"""One optimizer's steps, from its groups and its state to the back ends.

A step confirms the plan of the last one, or mends it, or makes a new one. Then it takes the
gradient's norm if it clips, runs the tasks, and hands their sums to a monitor if there is one.
"""

import math
import os
import threading
import warnings
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nearone.engine import clipping, validator
from nearone.engine.groups import Configure, Group, GroupTable
from nearone.engine.observer import Observer
from nearone.engine.plan import Plan, States
from nearone.engine.routes import Routes, StalePlan
from nearone.engine.sharding import GivenParameters, Sharding, ZeroFinder, local_gradient
from nearone.engine.signals import DeferredSignals
from nearone.kernels.gpu.transfers import AsyncReader, is_capturing
from nearone.kernels.program import GRADIENT_SCALE, KernelError
from nearone.kernels.reductions import MAX

working_kernels = {"cpu", "gpu"}
"""The compiled back ends that have not failed in this process. The GPU's needs the CPU's check."""
_ATTEMPTS = 5
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()


def _renew_locks() -> None:
    """A thread that held one at a fork does not exist in the child."""
    for engine in _engines:
        engine.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


class Engine:
    """It does not keep its optimizer alive."""

    def __init__(self, optimizer: object, *, takes_sparse: bool) -> None:
        self.lock = threading.RLock()
        """Held by each step, checkpoint and call of the monitor, so that threads take turns."""
        self.observer: Observer | None = None
        self.plan: Plan | None = None
        self.norm: float | Tensor | None = None
        """The gradient's at the last step, if that clipped."""
        self.given, self.zero_finder = GivenParameters(), ZeroFinder(optimizer)
        self._in_order: set[int] = set()
        self._takes_sparse, self._late_norms = takes_sparse, AsyncReader()
        _engines.add(self)

    def observe(self, observer: Observer | None) -> None:
        """Take the observer's sums, with its current buffers, from the next step on."""
        with self.lock:
            self.observer, self.plan = observer, None

    def step(self, groups: Sequence[Group], state: States, configure: Configure) -> None:
        with self.lock:
            plan = self.plan
            if plan and not plan.groups.refresh(groups, configure):
                plan = self.plan = None
            # The usual step is one native call, which no signal can interrupt.
            if plan and self._is_one_call and not any(plan.groups.tensors):
                objects = plan.objects(groups, state)
                status = self._step_routes.validate_and_run_cpu(objects)
                if not status & validator.STALE:
                    self._step_routes.tell_autograd(objects, status)
                    return
            with DeferredSignals():
                if self.observer and not state and only_creates_state(groups, self.zero_finder):
                    observer = self.observer
                    self.observe(None)
                    try:
                        self._plan_and_run(groups, state, configure)
                    finally:
                        self.observe(observer)
                else:
                    self._plan_and_run(groups, state, configure)

    def _plan_and_run(self, groups: Sequence[Group], state: States, configure: Configure) -> None:
        created: list[Tensor] = []
        """The parameters whose state was made for this step, and must go if it is not taken."""
        status = 0
        for attempt in range(_ATTEMPTS + 1):
            try:
                if self.plan is None:
                    # If other threads keep changing the tensors, torch operations need no check.
                    kernels = frozenset(working_kernels if attempt < _ATTEMPTS else ())
                    self._new_plan(groups, state, configure, kernels, created)
                elif status:
                    self._mend_plan(self.plan, state, status, created)
                self._run(groups, state, created)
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
        self.plan = None
        while created:
            state.pop(created.pop(), None)

    def _new_plan(
        self,
        groups: Sequence[Group],
        state: States,
        configure: Configure,
        kernels: frozenset[str],
        created: list[Tensor],
    ) -> None:
        self.zero_finder.stop()
        table = GroupTable(groups, configure)
        if self.observer or table.max_grad_norm is not None:
            self.given.refuse_hidden_shards(
                groups, "a monitor" if self.observer else "max_grad_norm"
            )
        plan = Plan(groups, state, table, self.observer, kernels)
        self._sharding = Sharding(plan.parameters, self.zero_finder.zero)
        if self.observer:
            self.observer.planning(plan.infos, table)
        self._mend_plan(plan, state, validator.UNPLANNED, created)

    def _mend_plan(self, plan: Plan, state: States, status: int, created: list[Tensor]) -> None:
        """Take in new gradients and moved weights. After an error there is no plan."""
        self.plan = None
        if any(map(is_capturing, plan.parameters[:1])):
            raise RuntimeError(
                "The optimizer cannot set itself up inside a CUDA graph's capture. Take one "
                "ordinary step first, with the same tensors and settings."
            )
        if status & validator.UNPLANNED:
            plan.add_tasks(state, takes_sparse=self._takes_sparse, created=created)
        in_order = plan.sharing_memory()
        if status & validator.UNPLANNED or in_order != self._in_order:
            clips = plan.groups.max_grad_norm is not None
            self._in_order, self._step_routes = in_order, Routes(plan, in_order)
            self._norm_routes = Routes(plan, in_order, norms=True) if clips else None
            self._is_one_call = self._step_routes.is_one_call and not (clips or self.observer)
        if plan.validator:
            plan.validator.accept_moves()
        self.plan = plan

    def _run(self, groups: Sequence[Group], state: States, created: list[Tensor]) -> None:
        plan, step_routes, norm_routes = self.plan, self._step_routes, self._norm_routes
        assert plan is not None
        objects, norm, scale = plan.objects(groups, state), None, None
        if not plan.validator:
            self.plan = None
        if norm_routes and plan.groups.max_grad_norm is not None:
            squares = norm_routes.run(objects)
            stays_on_gpu = norm_routes.is_on_one_gpu and not norm_routes.failure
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
                plan.groups.table[:, GRADIENT_SCALE], scale = scale, None
            results = step_routes.run(objects, scale)
            created.clear()
            if self.observer:
                self.observer.stepped(results, norm)

        if failure := step_routes.failure or (norm_routes and norm_routes.failure):
            self.plan = None
            _give_up_kernel(failure)
        if isinstance(self.norm, Tensor):
            clipping.warn_of_skips(self._late_norms.request(self.norm))
        elif self.norm is not None:
            clipping.warn_of_skips([self.norm])


def _give_up_kernel(error: KernelError) -> None:
    if error.back_end in working_kernels:
        working_kernels.difference_update({error.back_end, "gpu"})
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
