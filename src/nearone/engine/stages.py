"""The stages that go around any rule: clipping, weight decay, storage and the monitor's sums."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, NamedTuple, Protocol

import torch

from nearone.engine import rounding
from nearone.kernels.program import Program, working_dtype
from nearone.kernels.reductions import SUM, Reduction
from nearone.rules import Buffer, Counter, Rule, Step, Update, xp
from nearone.rules.xp import Array, Value

Decay = Literal["none", "coupled", "decoupled"]


@dataclass(frozen=True)
class StepOptions:
    """The choices of a parameter group that are fixed when its kernel is compiled."""

    rule: Rule
    decay: Decay = "none"
    maximize: bool = False
    clips: bool = False
    has_tiny_eps: bool = False
    stores_step: bool = True
    state_dtype: torch.dtype | None = None
    differentiable: bool = False
    capturable: bool = False

    @cached_property
    def scalars(self) -> tuple[str, ...]:
        """The names of the group's numbers, in the order of its row."""
        return ("gradient_scale", "lr", "weight_decay", "lr_power", *self.rule.scalars)

    @cached_property
    def buffers(self) -> Mapping[str, Buffer]:
        return {key: x for key, x in self.rule.state().items() if isinstance(x, Buffer)}

    @cached_property
    def counters(self) -> Mapping[str, Counter]:
        own = {key: x for key, x in self.rule.state().items() if isinstance(x, Counter)}
        return {"step": Counter(), **own}

    def program(self, dtypes: tuple[torch.dtype, ...], statistics: "Statistics | None") -> Program:
        return _step_program(self, dtypes, statistics)


class TracedStep(NamedTuple):
    """One step of some weights, as the monitor's statistics see it."""

    before: Array
    after: Array
    gradient: Array
    """As the rule takes it: after clipping, `maximize` and coupled decay."""
    update: Update
    step: Step
    decoupled_decay: Array
    """The weight decay if it is decoupled, and otherwise None."""


class Observation(NamedTuple):
    stores: Mapping[str, Array]
    reported: Sequence[Array]
    terms: Sequence[tuple[Reduction, Array]]


class Statistics(Hashable, Protocol):
    """Sums taken in the step's own pass."""

    @property
    def buffers(self) -> Sequence[str]:
        """The names of its own tensors for each parameter."""

    def observe(self, traced: TracedStep, buffers: Mapping[str, Array]) -> Observation: ...


@cache
def _step_program(
    options: StepOptions, dtypes: tuple[torch.dtype, ...], statistics: Statistics | None
) -> Program:
    """Its vectors are the gradient, the weights, the state's buffers and the statistics' own."""
    gradient, weights, *others = (Value("vector", "float", label=i) for i in range(len(dtypes)))
    state = dict(zip(options.buffers, others, strict=False))
    state |= {key: Value("counter", "float", label=i) for i, key in enumerate(options.counters)}
    state["step"] += 1.0
    step = Step(weights=weights, t=state["step"], has_tiny_eps=options.has_tiny_eps)
    vars(step).update({x: Value("scalar", "float", label=i) for i, x in enumerate(options.scalars)})
    step.lr = options.rule.rate(step)

    g = gradient * step.gradient_scale if options.clips else gradient
    g = -g if options.maximize else g
    g = g + step.weight_decay * weights if options.decay == "coupled" else g
    update = options.rule.update(g, state, step)
    decay = step.weight_decay if options.decay == "decoupled" else None
    # Scaling the weights by 1 - lr · decay would lose a small product to rounding.
    change = update.change if decay is None else update.change + step.lr * decay * weights
    if options.has_tiny_eps:
        momenta = (key for key, buffer in options.buffers.items() if buffer.is_momentum)
        state |= {key: _flushed(state[key], g, working_dtype(dtypes)) for key in momenta}
    new = [weights - change, *(state[key] for key in options.buffers)]
    stores = _rounded(dict(enumerate(new, start=1)), dtypes, step.t)

    observation = Observation({}, (), ())
    if statistics:
        own = dict(zip(statistics.buffers, others[len(options.buffers) :], strict=True))
        traced = TracedStep(weights, stores[1], g, update, step, decay)
        observation = statistics.observe(traced, own)
        stores |= {own[name].label: value for name, value in observation.stores.items()}
    return Program(
        dtypes,
        stores,
        counters=[state[key] for key in options.counters],
        reported=list(map(xp.lift, observation.reported)),
        terms=[(reduction, xp.lift(term)) for reduction, term in observation.terms],
        keeps_subnormals=options.has_tiny_eps,
    )


def _flushed(momentum: Array, g: Array, dtype: torch.dtype) -> Array:
    """A kernel that keeps subnormals must still not be slowed by a momentum that has faded."""
    return xp.where((g == 0.0) & (abs(momentum) < torch.finfo(dtype).tiny), 0.0, momentum)


def _rounded(
    exact: Mapping[int, Array], dtypes: Sequence[torch.dtype], t: Array
) -> dict[int, Array]:
    """The new values of vectors, as their dtypes can hold them."""
    stores = dict(exact)
    for vector, value in exact.items():
        if dtypes[vector].itemsize == 2:
            noise = rounding.noise(t, stream=vector - 1)
            stores[vector] = rounding.round_stochastically(value, dtypes[vector], noise)
    if dtypes[1].itemsize == 2:  # a NaN anywhere reaches the weight, where it must show
        stores[1] = xp.where(exact[1] == exact[1], stores[1], exact[1])
    return stores


@cache
def norm_program(dtype: torch.dtype) -> Program:
    """The gradient's sum of squares."""
    gradient = Value("vector", "float", label=0)
    return Program([dtype], terms=[(SUM, gradient * gradient)])
