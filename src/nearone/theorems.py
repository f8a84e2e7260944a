"""The settings that each of the paper's six theorems assumes."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

_SYMBOLS = {"lr_power": "a", "beta1_power": "b1", "beta2_power": "b2"}


class Assumptions(NamedTuple):
    """What a theorem asks of the optimizer."""

    monotone: bool
    best_powers: Mapping[str, float]
    """The power laws that the theorem uses, each with its default exponent."""
    condition: str = ""
    holds: Callable[..., bool] = lambda: True


THEOREMS = {
    "3.1": Assumptions(False, {}),
    # The paper singles out no exponents for 3.2. These make its step term fall as 1/√k.
    "3.2": Assumptions(
        False,
        {"lr_power": 0.5, "beta1_power": 0.25, "beta2_power": 0.5},
        "a - b1 + b2/2 > 0",
        lambda a, b1, b2: a - b1 + b2 / 2 > 0,
    ),
    "3.3": Assumptions(True, {}),
    "3.4": Assumptions(True, {"beta2_power": 1.0}, "b2 < 2", lambda b2: b2 < 2),
    "3.5": Assumptions(True, {"lr_power": 0.5}, "a < 1", lambda a: a < 1),
    "3.6": Assumptions(
        True, {"lr_power": 0.25, "beta2_power": 0.5}, "a + b2/2 < 1", lambda a, b2: a + b2 / 2 < 1
    ),
}


def theorem_settings(
    theorem: str,
    *,
    lr_power: float | None = None,
    beta1_power: float | None = None,
    beta2_power: float | None = None,
) -> dict[str, Any]:
    """Keywords that make `nearone.Adam` run the schedule of one of Theorems 3.1 to 3.6.

    An exponent left out takes the value with the best rate in the paper. One that the theorem
    does not use, or that lies outside its range, raises `ValueError`.

    >>> theorem_settings("3.6")
    {'lr_power': 0.25, 'beta2_power': 0.5, 'monotone': True, 'eps': 0.0}
    """
    if theorem not in THEOREMS:
        raise ValueError(f"No theorem {theorem!r}; choose one of {', '.join(map(repr, THEOREMS))}.")
    assumptions = THEOREMS[theorem]
    powers = dict(assumptions.best_powers)
    for name, value in zip(_SYMBOLS, (lr_power, beta1_power, beta2_power), strict=True):
        if value is None:
            continue
        if name not in powers:
            users = ", ".join(key for key, other in THEOREMS.items() if name in other.best_powers)
            raise ValueError(f"Theorem {theorem} has no {name}; leave it out, or use {users}.")
        if not 0 < value < math.inf:
            raise ValueError(f"Theorem {theorem} needs a finite {name} above 0, got {value}.")
        powers[name] = float(value)
    if not assumptions.holds(*powers.values()):
        given = ", ".join(f"{_SYMBOLS[name]} = {name} = {value}" for name, value in powers.items())
        raise ValueError(f"Theorem {theorem} needs {assumptions.condition}, got {given}.")
    return {**powers, "monotone": assumptions.monotone, "eps": 0.0}
