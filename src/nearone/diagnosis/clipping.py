"""Which steps were clipped, and what the gradient's norm was before."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nearone.diagnosis.results import Action, Figure, Finding
from nearone.diagnosis.series import Floats

_FEWEST_STEPS = 50
_TOLERANCE = 1e-3
_ROUNDING = 0.01
"""A trainer may take the norm in 16 bits, so a smaller gap to the monitor's is no clipping."""


@dataclass(frozen=True)
class Clipping:
    share: float
    """Of all steps."""
    recent_share: float
    """Of the later half. Early steps are clipped in many a healthy run."""
    is_exact: bool
    """If not, some clipped steps are inferred from norms at the limit."""
    steps: int
    limit: float
    usual_norm: float | None
    """Before clipping, if that was ever recorded."""

    def figure(self) -> Figure:
        return Figure("Share of steps clipped", self.share, self.is_exact)


def undo_clipping(
    after: Floats, before: Floats, declared: float | None
) -> tuple[Floats, Clipping | None]:
    """Each step's norm before clipping, as far as it can be told. NaN means not recorded.

    A trainer may log `before` only every few steps. In between, a step at the limit was clipped,
    and the last norm that was logged stands in for its own.
    """
    is_known, has_norm = ~np.isnan(before), np.isfinite(after)
    if not has_norm.any():
        return np.where(is_known, before, after), None
    is_cut = before > after * (1 + _ROUNDING)
    if is_cut.any():
        limit: float | None = float(np.median(after[is_cut]))
    else:
        limit = _ceiling(after[has_norm], declared)
    if not limit:
        return np.where(is_known, before, after), None
    is_inferred = ~is_known & _is_at(after, limit)
    latest = np.maximum.accumulate(np.where(is_known, np.arange(len(before)), is_known.argmax()))
    norms = np.where(is_known | is_inferred, np.fmax(before[latest], after), after)
    is_clipped = (is_cut | is_inferred | (before > limit))[has_norm]
    if not is_clipped.any():
        return norms, None
    half, is_exact = len(is_clipped) // 2, not is_inferred.any()
    usual = float(np.median(norms[has_norm][half:])) if is_known.any() else None
    shares = float(is_clipped.mean()), float(is_clipped[half:].mean())
    return norms, Clipping(*shares, is_exact, len(is_clipped), limit, usual)


def _ceiling(norms: Floats, declared: float | None) -> float | None:
    """Clipping that nobody declared shows as a round ceiling that many steps touch."""
    if declared:
        return declared
    top = float(norms.max())
    is_round = top and abs(float(f"{top:.2g}") / top - 1) < 1e-4
    return top if is_round and _is_at(norms, top).sum() >= 10 else None


def _is_at(norms: Floats, limit: float) -> NDArray[np.bool_]:
    return np.asarray(np.abs(norms / limit - 1) < _TOLERANCE)


def often_clipped(clipping: Clipping | None) -> Finding | None:
    if not clipping or clipping.steps < _FEWEST_STEPS or clipping.recent_share < 0.8:
        return None
    text = f"{clipping.share:.0%} of all steps were clipped to a norm of {clipping.limit:.3g}"
    advice = "Keep going, and raise the clipping limit until it cuts only unusual gradients."
    if clipping.usual_norm:
        text += f", where the usual norm is about {clipping.usual_norm:.3g}"
        advice = f"Keep going, and raise the clipping limit to about {2 * clipping.usual_norm:.2g}."
    text += ". So clipping rescales ordinary steps, which matters less for Adam than for SGD."
    figures = (clipping.figure(),)
    return Finding("often clipped", None, (), text, "warning", figures, Action("check", advice))
