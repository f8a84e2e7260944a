"""Theorems 3.1 to 3.6 and Corollaries 3.1 and 3.2, under the paper's term names."""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from nearone.theorems import theorem_settings
from nearone.theory.five_terms import Floats, assemble, momentum_factors, momentum_scales
from nearone.theory.inputs import Constants, Measure, Settings, checked_count
from nearone.theory.terms import Terms

SINGLE_STEP = ("3.1", "3.2")
"""The theorems that bound one step k. The others bound the mean over steps 1 to K."""

_NAMES = {
    "3.1": ("C1", "C2", "C3", "C4", "C5"),
    "3.2": ("D1", "D2", "D3", "D4", "D5"),
    "3.3": ("C1_bar", "C2_hat", "C3", "C4", "C5"),
    "3.4": ("C1_hat", "C2_tilde", "C3", "C4", "C5"),
    "3.5": ("D1_bar", "D2_bar", "C3", "C4", "C5"),
    "3.6": ("D1_hat", "D2_hat", "C3", "C4", "C5"),
}

# Each corollary's name for a term of its theorem. Terms that are left out tend to zero.
_LIMIT_NAMES = {
    "3.1": {"C1": "C1", "C2": "C2_bar", "C3": "C3", "C4": "C4", "C5": "C5"},
    "3.2": {"D1": "D1", "D5": "D5"},
}


def theorem(
    name: str,
    constants: Constants,
    settings: Settings,
    steps: int,
    measure: Measure = "momentum",
    *,
    printed: bool = False,
) -> Terms:
    """The bound of Theorem `name`: at step k = `steps` for 3.1 and 3.2, else on the mean to K.

    All assume eps = 0 and no weight decay, and 3.3 to 3.6 assume Condition (1.9). `printed` keeps
    the paper's slips: in the second term of 3.4 to 3.6, and in the gradient bound of 3.2.
    """
    k = checked_count(f"For Theorem {name}, steps", steps, least=first_step(name))
    return evaluate(name, constants, settings, k, measure, printed=printed)


def corollary(
    name: str, constants: Constants, settings: Settings, measure: Measure = "momentum"
) -> Terms:
    """Corollary 3.1 or 3.2: the limit of the theorem of that number as k grows."""
    if name not in _LIMIT_NAMES:
        raise ValueError(f"No corollary {name!r}; choose '3.1' or '3.2'.")
    limit = evaluate(name, constants, settings, math.inf, measure)
    return Terms({new: limit[old] for old, new in _LIMIT_NAMES[name].items() if old in limit})


@dataclass
class StepMean:
    """The mean of Theorem 3.1's or 3.2's corrected bound over many steps, in constant memory.

    `StepMean(**dataclasses.asdict(mean))` restores it.
    """

    name: str
    settings: Settings
    steps: int = 0
    factor_sums: list[float] = field(default_factory=lambda: [0.0] * 5)

    def __post_init__(self) -> None:
        if self.name not in SINGLE_STEP:
            raise ValueError(
                f"StepMean is for Theorems '3.1' and '3.2', got {self.name!r}; "
                "for 3.3 to 3.6, theorem() already bounds the mean."
            )
        if isinstance(self.settings, dict):
            self.settings = Settings(**self.settings)
        _powers(self.name, self.settings)

    def add(self, ks: ArrayLike) -> None:
        """Include the steps `ks`, counted from 0."""
        k = np.asarray(ks, dtype=np.float64).ravel()
        least = first_step(self.name)
        wrong = k[~np.isfinite(k) | (k < least) | (k != np.floor(k))]
        if wrong.size:
            raise ValueError(
                f"Theorem {self.name} bounds whole steps from k = {least}; leave out {wrong[0]:g}."
            )
        factors = _factors(self.name, self.settings, k, printed=False)
        self.factor_sums = [
            total + float(np.broadcast_to(factor, k.shape).sum())
            for total, factor in zip(self.factor_sums, factors, strict=True)
        ]
        self.steps += k.size

    def terms(self, constants: Constants, measure: Measure = "momentum") -> Terms:
        """The mean of each term over the steps added."""
        if not self.steps:
            raise ValueError(
                f"Theorem {self.name} has no step to bound yet; "
                f"it starts at k = {first_step(self.name)}."
            )
        means = [total / self.steps for total in self.factor_sums]
        return assemble(_NAMES[self.name], means, _scales(self.name, constants), measure)


def first_step(name: str) -> int:
    """The least k or K that a theorem covers. The paper starts 3.2 at 1, where it divides by 0."""
    return {"3.1": 0, "3.2": 2}.get(name, 1)


def evaluate(
    name: str,
    constants: Constants,
    settings: Settings,
    k: float,
    measure: Measure,
    *,
    printed: bool = False,
) -> Terms:
    """`theorem` at an unchecked k. Every factor is written so that k = ∞ gives its limit."""
    factors = [float(factor) for factor in _factors(name, settings, np.float64(k), printed)]
    scales = _scales(name, constants)
    terms = assemble(_NAMES[name], factors, scales, measure)
    if printed and name == "3.2":
        # The paper's gradient bound also keeps D4, which D5 already contains.
        return Terms({**assemble(_NAMES[name], factors, scales, "momentum"), **terms})
    return terms


def _powers(name: str, settings: Settings) -> tuple[float, float, float]:
    """The paper's a, b1 and b2, range-checked, with 0 for a schedule that is constant."""
    chosen = theorem_settings(
        name,
        lr_power=settings.lr_power,
        beta1_power=settings.beta1_power,
        beta2_power=settings.beta2_power,
    )
    a, b1, b2 = (chosen.get(key, 0.0) for key in ("lr_power", "beta1_power", "beta2_power"))
    if not b1 and settings.beta1 == 0:
        raise ValueError(f"Theorem {name} divides by beta1, so it needs beta1 above 0.")
    return a, b1, b2


def _bias_correction(beta: float, k: Floats) -> Floats:
    """1 - β^(k+1), without cancellation near one."""
    correction: Floats = -np.expm1((k + 1) * np.log(beta))
    return correction


@np.errstate(all="ignore")
def _factors(name: str, settings: Settings, k: Floats, printed: bool) -> tuple[Floats, ...]:
    """How each of the five terms depends on the schedule."""
    a, b1, b2 = _powers(name, settings)
    lr, p = settings.lr, a + b2 / 2
    beta1: Floats = -np.expm1(-b1 * np.log(k)) if b1 else np.float64(settings.beta1)
    gap = k**-b1 if b1 else 1 - beta1
    third, fourth, fifth = momentum_factors(beta1, gap)

    first: Floats
    second: Floats
    if name == "3.1":
        first = np.float64(1)
        c, q = _bias_correction(settings.beta1, k), _bias_correction(settings.beta2, k)
        second = lr * np.sqrt(q) / (2 * c)
    elif name == "3.2":
        first = np.float64(1)
        second = lr * k ** (b1 - p) / 2
        if printed:  # k^(b1²) stands where the proof gives k^(2 b1).
            fifth = k ** (b1 * (b1 - 2)) / beta1 + 2 * gap
    else:
        first = k ** (p - 1) / (2 * lr)
        if not b2:
            first = first / math.sqrt(1 - settings.beta2)
        if name == "3.3":
            first = first * _bias_correction(settings.beta1, k)
        # The mean of k^-p is at most K^-p/(1-p), where (A.18) has 2 K^-p.
        mean_power = k**-p * (2 if printed and p else 1 / (1 - p))
        second = lr * mean_power / (2 * gap)
    return first / beta1, second / beta1, third, fourth, fifth


def _scales(name: str, constants: Constants) -> tuple[float, ...]:
    """How each of the five terms depends on the constants."""
    S, root_M = constants.S, math.sqrt(constants.M)
    inverse_root_v = 1 / math.sqrt(constants.v_min) if constants.v_min else math.inf
    if name in SINGLE_STEP:
        first = constants.D * S * math.sqrt(root_M * inverse_root_v)
    else:
        first = constants.d * constants.D_tilde * root_M
    return first, S * S * inverse_root_v, *momentum_scales(constants)
