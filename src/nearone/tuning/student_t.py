"""Student's t distribution, without a dependency on SciPy."""

import math
from functools import cache

import numpy as np


@cache
def critical_t(confidence: float, degrees: int) -> float:
    """The half-width of a two-sided interval in standard errors, for these degrees of freedom."""
    # With t = √ν tan φ, the density is cos(φ)^(ν-1) on a finite range, which is easy to integrate.
    angles = np.linspace(0, math.pi / 2, 20_001)
    density = np.cos(angles) ** (degrees - 1)
    mass = np.concatenate([[0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(degrees) * math.tan(np.interp(confidence * mass[-1], mass, angles))
