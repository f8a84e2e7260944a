"""What a rule declares: its scalars, its state, its update, and which bounds cover it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Flag, auto
from types import SimpleNamespace
from typing import ClassVar, Literal, NamedTuple

from nearone.rules import xp
from nearone.rules.xp import Array

State = dict[str, Array]


class Buffer(NamedTuple):
    """An entry of the state that has the parameter's shape."""

    start: float | Literal["weights"] = 0.0
    optional: bool = False
    """Whether a checkpoint may lack it, as its option can be switched on in mid-run."""
    is_momentum: bool = False
    """Whether it is linear in the gradients. Such a buffer may be zeroed once it is subnormal."""


class Counter(NamedTuple):
    """An entry of the state that is one float64 for the whole parameter."""

    start: float = 0.0
    optional: bool = False


class Moments(NamedTuple):
    """A rule's m and v, which can be packed together since m is of the order of √v."""

    first: str = "exp_avg"
    second: str = "exp_avg_sq"
    is_root: bool = False
    """Whether the second buffer holds √v."""
    fills_slowly: bool = True
    """Whether v after t steps is short by the factor 1 - β2^t."""
    averages_squares: bool = True
    """Whether v is the moving average of g², which bounds m / √v."""


class Step(SimpleNamespace):
    """What an update can read: these, and each of its rule's `scalars` by name."""

    weights: Array
    t: Array
    """The parameter's step count, from 1."""
    lr: Array
    """The result of `Rule.rate`."""
    has_tiny_eps: bool

    @property
    def k(self) -> Array:
        """The paper's index for its power laws: t - 1, but 1 at the first step."""
        return xp.maximum(1.0, self.t - 1.0)

    def divide(self, numerator: Array, h: Array) -> Array:
        """With eps=0, h is 0 where the gradient has always been 0. No step is taken there."""
        return xp.where(h == 0.0, 0.0, numerator / h) if self.has_tiny_eps else numerator / h


class Update(NamedTuple):
    """What a rule makes of one gradient. All but `change` is only for the monitor.

    The letters are those of θ ← θ - lr · m / (c h).
    """

    change: Array
    """What is subtracted from the weights."""
    m: Array = None
    """The first moment. None stands for the gradient itself."""
    v: Array = math.inf
    """The second moment."""
    h: Array = 1.0
    """The denominator, which in Adam is √v̂ + eps."""
    c: Array = 1.0
    """The first moment's bias correction."""
    gap1: Array = 1.0
    """1 - β1. A β close to one rounds to one in float32, while its gap keeps full precision."""
    gap2: Array = math.nan
    """1 - β2."""


class Assumption(Flag):
    """What the monitor's bounds can assume about a rule."""

    NONE = 0
    STEPS_ALONG_MOMENTUM = auto()
    """The change is lr · m / (c h)."""
    AVERAGES_GRADIENTS = auto()
    """m is β1 m + (1 - β1) g, from 0."""
    IS_ALGORITHM_1 = auto()
    """It is the paper's Adam."""


MOMENTUM_METHOD = Assumption.STEPS_ALONG_MOMENTUM | Assumption.AVERAGES_GRADIENTS


@dataclass(frozen=True)
class Rule(ABC):
    """The part of a step that differs between optimizers.

    Its fields are fixed when a kernel is compiled. Its `scalars` can change at any step. Clipping,
    weight decay, storage, averaging and the monitor's sums go around it, in `engine/stages.py`.
    """

    scalars: ClassVar[tuple[str, ...]] = ()
    """The numbers that it reads from a parameter group. `betas` gives "beta1" and "beta2"."""
    stores_step: ClassVar[bool] = True
    """Whether the state always has the key "step"."""
    ignores_zeros: ClassVar[bool] = False
    """Whether a zero gradient changes nothing, so that a sparse step can skip those entries."""
    applies_decay: ClassVar[bool] = False
    """Whether its update includes `step.weight_decay`, so that no stage is to add that."""
    tiny_eps: ClassVar[float] = 1e-12
    """With an eps below this, a subnormal second moment can change the step."""

    def __init_subclass__(cls) -> None:
        # A proof for one rule says nothing about a rule derived from it.
        if "assumptions" not in vars(cls):
            cls.assumptions = Rule.assumptions  # type: ignore[method-assign]

    @abstractmethod
    def state(self) -> Mapping[str, Buffer | Counter]:
        """The entries of a parameter's state, other than "step"."""

    @abstractmethod
    def update(self, g: Array, state: State, step: Step) -> Update:
        """Take in the gradient `g`, replacing the entries of `state`."""

    def rate(self, step: Step) -> Array:
        """This step's rate, from the group's in `step.lr`."""
        return step.lr * xp.power(step.k, -step.lr_power)

    def moments(self) -> Moments | None:
        """Its m and v, if it has both."""
        return None

    def assumptions(self) -> Assumption:
        """Those that it meets. A subclass does not inherit them."""
        return Assumption.NONE


def mean_square(old: Array, x: Array, gap: Array) -> Array:
    """The moving average of x². As in torch, `gap` comes first, so that x² does not overflow."""
    return xp.fade(old, gap, gap * x * x, may_overflow=True)


def bias_correction(gap: Array, exponent: Array) -> Array:
    """1 - (1 - gap)^exponent, without cancellation."""
    return -xp.expm1(exponent * xp.log1p(-gap))
