"""How often the gradient is clipped."""

from dataclasses import dataclass

import numpy as np

from nearone.diagnosis.history import History
from nearone.diagnosis.results import Action, Figure, Finding

_FEWEST_STEPS = 50
_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Clipping:
    share: float
    """Of all steps."""
    recent_share: float
    """Of the later half. Early steps are clipped in many a healthy run."""
    steps: int
    limit: float
    usual_norm: float | None
    """Before clipping. Without it, the clipped steps are inferred from norms at the limit."""

    def figure(self) -> Figure:
        return Figure("Share of steps clipped", self.share, exact=self.usual_norm is not None)


def clipping_of(history: History) -> Clipping | None:
    after, before = history.clipped_norm.values, history.gradient_norm.values
    if not len(after) or len(before) != len(after):
        return None
    is_clipped, half = before > after * (1 + 1e-6), len(after) // 2
    if is_clipped.any():
        limit, usual = float(np.median(after[is_clipped])), float(np.median(before[half:]))
    elif "unclipped_gradient_norm" in history.run.steps:
        return None
    else:
        limit, usual = float(after.max()), None
        is_clipped = after > limit * (1 - _TOLERANCE)
        if given := history.clipping_limit:
            is_clipped &= abs(limit / given - 1) < _TOLERANCE
        # Clipping that nobody declared shows as a round ceiling that many steps touch.
        elif is_clipped.sum() < 10 or not limit or abs(float(f"{limit:.2g}") / limit - 1) > 1e-4:
            return None
    return Clipping(is_clipped.mean(), is_clipped[half:].mean(), len(after), limit, usual)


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
