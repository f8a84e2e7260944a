"""How the weights move, beside how pure noise would move them.

Neither ratio depends on the scale of the loss, the weights or the rate. Each is NaN where the
record does not allow it.
"""

import math

import numpy as np

from nearone.diagnosis.history import History
from nearone.diagnosis.series import Series


def drift(history: History, step: int) -> float:
    """The distance covered in the window of `step`, over that of a random walk with such updates.

    It is above 1 where the updates agree on a direction, and below where a basin holds them back.
    """
    for window in history.run.windows:
        if window["first_step"] <= step <= window["step"] and window.get("layers"):
            updates = history.update_norm.between(window["first_step"], window["step"]).values
            moved = np.array(window["layers"].get("moved") or [], np.float64)
            return float(np.sqrt(np.nansum(moved**2) / (updates @ updates) / _memory(history)))
    return math.nan


def agreement(history: History, first: int, last: int) -> float:
    """The momentum's norm, over what it would be if the gradients were independent.

    It is below 1 where each gradient undoes the last, because the steps overshoot.
    """
    momentum = Series.of(history.steps, history.run.steps.get("momentum_norm"))
    norms = _rms(momentum.between(first, last)), _rms(history.clipped_norm.between(first, last))
    return float(np.divide(*norms) * math.sqrt(_memory(history)))


def _rms(series: Series) -> float:
    return math.sqrt(series.values @ series.values / len(series)) if series else math.nan


def _memory(history: History) -> float:
    """The number of gradients that the momentum averages, in effect."""
    group = (history.run.info.get("groups") or [{}])[0]
    beta = (group.get("betas") or [group.get("momentum")])[0]
    return (1 + beta) / (1 - beta) if isinstance(beta, float | int) and beta < 1 else math.nan
