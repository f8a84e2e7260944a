"""Monitor an optimizer that is not nearone's, through its step hooks.

An engine of our own follows it. After each of its steps, one pass of our kernels reads the
gradients and the weights, takes the sums, and keeps the weights to measure the next step against.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from nearone.engine.engine import Engine, only_creates_state
from nearone.engine.groups import Group, GroupConfig, GroupTable
from nearone.engine.parameters import parameters_of
from nearone.engine.stages import Statistics, StepOptions, TracedStep
from nearone.kernels import layout
from nearone.kernels.program import LR_COLUMN, Program
from nearone.monitor.observer import StepObserver
from nearone.rules import Buffer, Rule, State, Step, Update, xp
from nearone.rules.xp import Array, Value
from nearone.torch_internals import local, untraced

_PREVIOUS = "previous"


@dataclass(frozen=True)
class _Follow(Rule):
    """The change has been made already, and is read off the weights."""

    stores_step = False

    def state(self) -> Mapping[str, Buffer]:
        return {_PREVIOUS: Buffer("weights", optional=True)}

    def update(self, g: Array, state: State, step: Step) -> Update:
        before, state[_PREVIOUS] = state[_PREVIOUS], step.weights
        return Update(before - step.weights)


@dataclass(frozen=True)
class _Options(StepOptions):
    def program(self, dtypes: tuple[torch.dtype, ...], statistics: Statistics | None) -> Program:
        return _program(self, dtypes, statistics)


@cache
def _program(options: _Options, dtypes: tuple[torch.dtype, ...], statistics: Statistics) -> Program:
    """Unlike a step's, it stores no weights."""
    g, weights, before, *own = (Value("vector", "float", label=i) for i in range(len(dtypes)))
    t, state = Value("counter", "float", label=0) + 1.0, {_PREVIOUS: before}
    step = Step(
        weights=weights, t=t, lr=Value("scalar", "float", label=LR_COLUMN), gradient_scale=1.0
    )
    g = -g if options.maximize else g
    traced = TracedStep(before, weights, g, options.rule.update(g, state, step), step, None)
    _, reported, terms = statistics.observe(traced, dict(zip(statistics.buffers, own, strict=True)))
    return Program(
        dtypes, {before.label: state[_PREVIOUS]}, [t], list(map(xp.lift, reported)), terms
    )


def _configure(group: Group) -> GroupConfig:
    options = _Options(_Follow(), maximize=bool(group.get("maximize")))
    lr: Any = group.get("lr")
    if not (isinstance(lr, Tensor) and not lr.is_cpu):
        lr = float(lr) if hasattr(lr, "__float__") else torch.nan  # some choose their own
    return GroupConfig(options, dict.fromkeys(options.scalars, 0.0) | {"lr": lr}, None)


def _is_unchanged(gradient: Tensor | None, copy: Tensor) -> bool:
    if gradient is None:
        return False
    now, before = (local(x).to_dense() for x in (gradient, copy))
    return bool(torch.isclose(now, before, rtol=0, atol=0, equal_nan=True).all())


class Follower:
    """It does not keep the optimizer alive: each hook is handed it."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self.engine = Engine(optimizer, takes_sparse=True)
        for group in optimizer.param_groups:
            self.engine.given_parameters.add(group)
        self._state: dict[Tensor, dict[str, Any]] = {}
        self._is_stepping, self._parameter_count = False, 0
        self._alters_gradients: bool | None = None
        """Some optimizers overwrite or drop them in their step. None until that is known."""
        self._gradients: list[tuple[Tensor, Tensor]] = []
        """Parameters with copies of their gradients from before the step."""

    def attach(self, optimizer: torch.optim.Optimizer, observer: StepObserver) -> ExitStack:
        """Returns what detaches it."""
        self._observer, hooks = observer, ExitStack()
        hooks.callback(self._state.clear)
        for register, hook in (
            (optimizer.register_step_pre_hook, self._before_step),
            (optimizer.register_step_post_hook, self._after_step),
            (optimizer.register_state_dict_post_hook, lambda *_: observer.optimizer_saved()),
            (
                optimizer.register_load_state_dict_post_hook,
                lambda _: observer.optimizer_loaded(),
            ),
        ):
            hooks.callback(register(hook).remove)  # type: ignore[arg-type]
        return hooks

    @untraced
    def _before_step(
        self, optimizer: torch.optim.Optimizer, arguments: Any, keywords: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]] | None:
        engine, groups = self.engine, optimizer.param_groups
        is_rehearsal = not optimizer.state and only_creates_state(groups, engine.zero_finder)
        self._is_stepping, self._gradients = not is_rehearsal, []
        if is_rehearsal:
            return None
        count = sum(len(group["params"]) for group in groups)
        if engine.plan is None or count != self._parameter_count:
            self._parameter_count = count
            self._start_from_current_weights(groups)
        if self._alters_gradients is False or hasattr(optimizer, "found_inf"):
            return None
        closure = keywords.get("closure", arguments[1] if len(arguments) > 1 else None)
        if not callable(closure):
            self._copy_gradients(groups)
            return None

        def copying_closure() -> Any:
            loss = closure()
            self._copy_gradients(groups)
            return loss

        if "closure" in keywords:
            return arguments, keywords | {"closure": copying_closure}
        return (arguments[0], copying_closure, *arguments[2:]), keywords

    def _copy_gradients(self, groups: list[Group]) -> None:
        """Of several evaluations in a step, as in L-BFGS, the first is at its own weights."""
        gradients = ((p, p.grad) for group in groups for p in group["params"])
        self._gradients = self._gradients or [(p, g.clone()) for p, g in gradients if g is not None]

    def _start_from_current_weights(self, groups: list[Group]) -> None:
        """What our own engine does as it plans, but before the weights move."""
        infos = list(parameters_of(groups))
        with torch.inference_mode(False), self._observer.exclusive():
            self.engine.given_parameters.refuse_hidden_shards(groups, "a monitor")
            self._observer.planning(infos, GroupTable(groups, _configure))
            self._state.clear()
            for info in infos:
                parameter = info.parameter
                if (parameter.requires_grad or parameter.grad is not None) and not is_lazy(
                    parameter
                ):
                    self._observer.buffers(info)
                    previous = layout.staggered_zeros_like(parameter.detach(), parameter.dtype, 3)
                    self._state[parameter] = {_PREVIOUS: previous.copy_(parameter.detach())}
            self.engine.drop_plan()

    @untraced
    def _after_step(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        saved, self._gradients = self._gradients, []
        if not self._is_stepping:  # a subclass that calls its parent's step runs the hooks twice
            return
        self._is_stepping = False
        # A fused optimizer skips inside its step, as GradScaler tells it to.
        if local(getattr(optimizer, "found_inf", 0)):
            self._observer.skipped_by_scaler()
            return
        if self._alters_gradients is None and saved:
            pairs = ((parameter.grad, copy) for parameter, copy in saved)
            self._alters_gradients = not all(_is_unchanged(*pair) for pair in pairs)
        altered = [(p, p.grad, copy) for p, copy in saved] if self._alters_gradients else []
        for parameter, _now, copy in altered:
            parameter.grad = copy
        try:
            self.engine.step(optimizer.param_groups, self._state, _configure)
        finally:
            for parameter, now, _copy in altered:
                parameter.grad = now
