"""The stages that go around any rule: clipping, decay, storage, averaging and the monitor."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Literal, NamedTuple, Protocol

import torch

from nearone.engine import packing, rounding
from nearone.kernels.program import Program, working_dtype
from nearone.kernels.reductions import SUM, Reduction
from nearone.rules import Buffer, Counter, Moments, Rule, State, Step, Update, xp
from nearone.rules.base import bias_correction
from nearone.rules.muon import Muon
from nearone.rules.xp import Array, Value

Decay = Literal["none", "coupled", "decoupled"]
Average = Literal["none", "ema_decay", "ema_power"]
AVERAGE = "ema"
"""The key of the averaged weights in a parameter's state."""
_HALF_WAY = 2**31  # as noise, it rounds to the nearest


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
    packed: Moments | None = None
    """The rule's moments, if they are stored as one packed buffer."""
    average: Average = "none"
    """The keyword that sets the decay of an average of the weights."""
    differentiable: bool = False
    capturable: bool = False

    @cached_property
    def scalars(self) -> tuple[str, ...]:
        """The names of the group's numbers, in the order of its row."""
        shared = ("gradient_scale", "lr", "weight_decay", "lr_power")
        return (*shared, *self.rule.scalars, *[self.average] * (self.average != "none"))

    @cached_property
    def buffers(self) -> Mapping[str, Buffer]:
        """As they are stored: the rule's, perhaps packed, and then the average."""
        buffers = {key: x for key, x in self.rule.state().items() if isinstance(x, Buffer)}
        if self.packed:
            del buffers[self.packed.first]
            start = float(buffers.pop(self.packed.second).start)
            buffers = {packing.WORDS: Buffer(packing.first_word(self.packed, start)), **buffers}
        if self.average != "none":
            buffers[AVERAGE] = Buffer("weights", optional=True)
        return buffers

    @cached_property
    def counters(self) -> Mapping[str, Counter]:
        own = {key: x for key, x in self.rule.state().items() if isinstance(x, Counter)}
        return {"step": Counter(), **own, **({packing.UNIT: Counter()} if self.packed else {})}

    @property
    def ignores_zeros(self) -> bool:
        """Whether the whole step leaves an element alone when its gradient is 0."""
        return self.rule.ignores_zeros and self.decay == "none" and self.average == "none"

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


def _inputs(
    options: StepOptions, dtypes: Sequence[torch.dtype]
) -> tuple[Array, State, Step, list[Value]]:
    """The gradient, the state and the step as a rule takes them, and the vectors that are left."""
    gradient, weights, *others = (
        Value("vector", "float" if dtype.is_floating_point else "int", label=i)
        for i, dtype in enumerate(dtypes)
    )
    state = dict(zip(options.buffers, others, strict=False))
    state |= {key: Value("counter", "float", label=i) for i, key in enumerate(options.counters)}
    step = Step(weights=weights, t=state["step"] + 1.0, has_tiny_eps=options.has_tiny_eps)
    vars(step).update({x: Value("scalar", "float", label=i) for i, x in enumerate(options.scalars)})
    step.lr = options.rule.rate(step)
    others = others[len(options.buffers) :]
    if isinstance(options.rule, Muon):
        step.direction = others.pop(0)

    g = gradient * step.gradient_scale if options.clips else gradient
    g = -g if options.maximize else g
    g = g + step.weight_decay * weights if options.decay == "coupled" else g
    return g, state, step, others


@cache
def _step_program(
    options: StepOptions, dtypes: tuple[torch.dtype, ...], statistics: Statistics | None
) -> Program:
    """Its vectors are the gradient, the weights, the state's buffers, Muon's direction and the
    statistics' own."""
    g, state, step, others = _inputs(options, dtypes)
    weights, state["step"] = step.weights, step.t
    if options.packed:
        update = _update_packed(options.rule, options.packed, g, state, step)
    else:
        update = options.rule.update(g, state, step)
    decay = step.weight_decay if options.decay == "decoupled" else None
    # Scaling the weights by 1 - lr · decay would lose a small product to rounding.
    change = update.change if decay is None else update.change + step.lr * decay * weights
    if options.has_tiny_eps:
        momenta = (key for key, buffer in options.buffers.items() if buffer.is_momentum)
        state |= {key: _flushed(state[key], g, working_dtype(dtypes)) for key in momenta}
    new = [weights - change, *(state[key] for key in options.buffers)]
    stores = _rounded(dict(enumerate(new, start=1)), dtypes, step.t)
    if options.average != "none":
        average = state[AVERAGE]
        stores[average.label] = xp.lerp(average, stores[1], _average_gap(options.average, step))

    observation = Observation({}, (), ())
    if statistics:
        own = dict(zip(statistics.buffers, others, strict=True))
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


def _update_packed(rule: Rule, moments: Moments, g: Array, state: State, step: Step) -> Update:
    """The weights move by the new moments as they are before rounding."""
    keys = moments.first, moments.second
    # The limit depends on the betas, which only an update tells. No code comes of this one.
    betas = rule.update(g, state | dict.fromkeys(keys, g), step)
    limit = packing.largest_ratio(moments, betas, step)
    decoded = packing.decode(state[packing.WORDS], state[packing.UNIT], moments, limit)
    state.update(zip(keys, decoded, strict=True))
    update = rule.update(g, state, step)
    unit = state[packing.UNIT] = packing.unit_after(moments, update, step)
    state[packing.WORDS] = packing.encode(state[keys[0]], state[keys[1]], unit, moments, step.t)
    return update


def _average_gap(average: Average, step: Step) -> Array:
    """One minus the decay. It is 1 at the first step, so the initial weights have no part."""
    if average == "ema_power":
        return bias_correction(1.0 / step.t, step.ema_power + 1.0)
    return xp.where(step.t == 1.0, 1.0, 1.0 - step.ema_decay)


def _flushed(momentum: Array, g: Array, dtype: torch.dtype) -> Array:
    """A kernel that keeps subnormals must still not be slowed by a momentum that has faded."""
    return xp.where((g == 0.0) & (abs(momentum) < torch.finfo(dtype).tiny), 0.0, momentum)


def _rounded(
    exact: Mapping[int, Array], dtypes: Sequence[torch.dtype], t: Array
) -> dict[int, Array]:
    """The new values of vectors, as their dtypes can hold them."""
    stores = dict(exact)
    for vector, value in exact.items():
        if dtypes[vector] in (torch.bfloat16, torch.float16):
            noise = rounding.noise(t, stream=vector - 1)
            stores[vector] = rounding.round_stochastically(value, dtypes[vector], noise)
    if dtypes[1].itemsize == 2:  # a NaN anywhere reaches the weight, where it must show
        stores[1] = xp.where(exact[1] == exact[1], stores[1], exact[1])
    return stores


@cache
def lookahead_program(options: StepOptions, dtypes: tuple[torch.dtype, ...]) -> Program:
    """On the step's tensors, it fills the direction with what Muon is to orthogonalize.

    Nothing else changes, so a step that fails after this has not begun.
    """
    assert isinstance(options.rule, Muon)
    g, state, step, _ = _inputs(options, dtypes)
    value, vector = options.rule.lookahead(g, state, step), step.direction.label
    if dtypes[vector] == torch.bfloat16:
        nearest = rounding.round_stochastically(value, torch.bfloat16, _HALF_WAY)
        value = xp.where(value == value, nearest, value)
    return Program(dtypes, {vector: value}, counters=[state[key] for key in options.counters])


@cache
def norm_program(dtype: torch.dtype) -> Program:
    """The gradient's sum of squares."""
    gradient = Value("vector", "float", label=0)
    return Program([dtype], terms=[(SUM, gradient * gradient)])
