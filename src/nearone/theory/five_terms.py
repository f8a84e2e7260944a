"""The five terms that all six theorems and the general bound are made of.

The first two come from the steps, the last three from the momentum. The momentum bound adds up
terms 1, 2, 3, 4 and the gradient bound 1, 2, 3, 5. Every term is a factor that depends on the
schedule times a scale that depends on the constants alone.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from nearone.theory.inputs import Constants, Measure, check_measure
from nearone.theory.terms import Terms

Floats: TypeAlias = NDArray[np.float64] | np.float64


def momentum_factors(beta1: Floats, gap: Floats) -> tuple[Floats, Floats, Floats]:
    """Factors of terms 3, 4 and 5. `gap` is 1 - β1, given apart to keep its digits near one."""
    return gap / beta1, gap, 1 / beta1 + 2 * gap


def momentum_scales(constants: Constants) -> tuple[float, float, float]:
    """Scales of terms 3, 4 and 5."""
    lag = constants.D * (constants.B + constants.S)
    return constants.D * constants.G, lag, lag


def assemble(
    names: Sequence[str], factors: Sequence[float], scales: Sequence[float], measure: Measure
) -> Terms:
    """Multiply out the five terms and keep the four that bound `measure`."""
    check_measure(measure)
    last = 3 if measure == "momentum" else 4
    return Terms({names[i]: factors[i] * scales[i] for i in (0, 1, 2, last)})
