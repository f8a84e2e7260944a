"""What the bounds take: the problem's constants and the optimizer's settings."""

import math
import sys
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, SupportsFloat, get_args

Measure = Literal["momentum", "gradient"]


def check_measure(measure: str) -> None:
    if measure not in get_args(Measure):
        raise ValueError(f"No measure {measure!r}; choose 'momentum' or 'gradient'.")


def checked_number(
    name: str, value: object, *, positive: bool = False, below: float = math.inf
) -> float:
    """`value` as a plain float in [0, below), or in (0, below) if `positive`."""
    number = float(value) if isinstance(value, SupportsFloat) else math.nan
    if not 0 <= number < below or (positive and number == 0):
        lower = "above 0" if positive else "at least 0"
        upper = "finite" if below == math.inf else f"below {below:g}"
        raise ValueError(f"{name} must be a number that is {lower} and {upper}, got {value!r}.")
    return number


def checked_count(name: str, value: object, *, least: int = 1) -> int:
    """`value` as a plain int that a float can hold."""
    if not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}.")
    if int(value) > sys.float_info.max:
        raise ValueError(f"{name} is too large for a float; keep it below 1e308.")
    return int(value)


@dataclass(frozen=True, kw_only=True)
class Constants:
    """The constants of the paper's assumptions, for a reference θ.

    To bound an expectation they must cover every run. To bound one run, take that run's extremes
    with `G=B` and no variance. B and M must also cover the steps before those that are bounded,
    since the moments remember them.
    """

    D: float
    """Largest distance ‖θ_k - θ‖, the iterate after the last step included."""
    D_tilde: float
    """Largest squared coordinate of θ_k - θ."""
    G: float
    """Largest norm of the full gradient."""
    B: float
    """Largest norm of a minibatch gradient."""
    M: float
    """Largest squared coordinate of a minibatch gradient."""
    v_min: float
    """v*: smallest coordinate of the second moment, before bias correction."""
    d: int
    """Number of weights."""
    variance: float = 0.0
    """σ²: variance of the gradient of one sample."""
    batch_size: int = 1

    def __post_init__(self) -> None:
        for name in ("D", "B", "D_tilde", "G", "M", "v_min", "variance"):
            object.__setattr__(self, name, checked_number(name, getattr(self, name)))
        for name in ("d", "batch_size"):
            object.__setattr__(self, name, checked_count(name, getattr(self, name)))

    @property
    def S(self) -> float:
        """√(σ²/b + G²), which bounds the root mean square norm of gradient and momentum."""
        return math.hypot(math.sqrt(self.variance / self.batch_size), self.G)


@dataclass(frozen=True)
class Settings:
    """Adam's hyperparameters. A power left as None takes the default of `theorem_settings`.

    A theorem that schedules β1 or β2 by a power ignores `beta1` or `beta2`.
    """

    lr: float
    beta1: float = 0.9
    beta2: float = 0.999
    lr_power: float | None = None
    beta1_power: float | None = None
    beta2_power: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "lr", checked_number("lr", self.lr, positive=True))
        for name in ("beta1", "beta2"):
            object.__setattr__(self, name, checked_number(name, getattr(self, name), below=1))
        for name in ("lr_power", "beta1_power", "beta2_power"):
            if (power := getattr(self, name)) is not None:
                object.__setattr__(self, name, checked_number(name, power, positive=True))
