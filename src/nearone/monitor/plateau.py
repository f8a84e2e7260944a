"""The plateau test. It needs no torch, so that a report can show how it was decided."""

import math

STANDARD_ERRORS = 1.96
"""How far from 0 a window's mean must be to count."""


def phase_of(mean: float, standard_error: float) -> str:
    """From the gradient measure against the window's start."""
    if not math.isfinite(mean + standard_error):
        return "non-finite"
    if abs(mean) <= STANDARD_ERRORS * standard_error:
        return "flat"
    return "noise" if mean > 0 else "descending"
