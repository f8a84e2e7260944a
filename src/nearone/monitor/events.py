"""The record's events: non-finite gradients, spikes and skipped steps."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nearone.engine.parameters import ParameterInfo
from nearone.kernels.program import Floats
from nearone.monitor.step_table import StepTable

Event = dict[str, Any]

_SPIKE = 4.0
"""How many times its recent median the gradient's norm must be."""
_RECENT_STEPS, _FEWEST_STEPS = 32, 8
_MOST_SPIKES, _MOST_TENSORS = 3, 20  # in one table of steps; in one event


def skipped_step(step: int, tensor: str | None = None) -> Event:
    """`step` is the number that it would have had."""
    return {"step": step, "kind": "skipped step", "tensor": tensor}


def non_finite_gradient(
    step: int, infos: Sequence[ParameterInfo], is_non_finite: Any, has_gradient: Any, norms: Floats
) -> Event:
    """The arrays are by position. A norm can overflow where no entry does, so it is capped."""
    figures = np.where(is_non_finite, norms, np.fmin(norms, np.finfo(np.float32).max))
    names = [infos[position].name for position in np.flatnonzero(has_gradient).tolist()]
    return {
        "step": step,
        "kind": "non-finite gradient",
        "tensor": infos[int(np.argmax(is_non_finite))].name,
        "layers": {"name": names, "gradient_norm": figures[has_gradient].tolist()},
    }


def first_non_finite_gradient(table: StepTable, infos: Sequence[ParameterInfo]) -> Event | None:
    if (table.totals["max_gradient"] < np.inf).all():
        return None
    is_non_finite = ~(table.by_tensor["max_gradient"] < np.inf)
    row = is_non_finite.any(axis=1).argmax()
    norms = np.sqrt(table.by_tensor["gradient_square"][row])
    return non_finite_gradient(
        int(table.steps[row]), infos, is_non_finite[row], table.active[row], norms
    )


def describe_non_finite(event: Event) -> str:
    """It names a tensor only if no other was hit."""
    norms = event.get("layers", {}).get("gradient_norm", ())
    is_alone = np.count_nonzero(~np.isfinite(norms)) == 1
    subject = f"The gradient of {event['tensor']}" if is_alone else "The gradient"
    return f"{subject} was not finite at step {event['step']}."


class SpikeLocator:
    """Keeps each tensor's gradient norm where the total leaps. The diagnosis judges the leap."""

    def __init__(self) -> None:
        self._recent: Floats = np.empty((0, 0))
        """The tensors' squared norms before clipping, at the latest steps."""

    def spikes(self, table: StepTable, infos: Sequence[ParameterInfo]) -> list[Event]:
        scales = np.fmin.reduce(table.scalars.gradient_scale, axis=1, initial=1)[:, None]
        new = table.by_tensor["gradient_square"] / scales**2
        squares = np.vstack([self._recent, new]) if self._recent.shape[1] == len(infos) else new
        self._recent, totals = squares[-_RECENT_STEPS:].copy(), squares.sum(axis=1)
        first = max(len(squares) - len(new), _FEWEST_STEPS)
        if len(totals) <= first or not totals[first:].max() > _SPIKE**2 * totals.min():
            return []
        windows = np.lib.stride_tricks.sliding_window_view(
            np.r_[np.full(_RECENT_STEPS, totals[:_FEWEST_STEPS].mean()), totals[:-1]], _RECENT_STEPS
        )
        leaps = totals[first:] / np.median(windows[first:], axis=1)
        # Of a run of high steps, the first is the one that shows where it began.
        is_high = (leaps > _SPIKE**2) & np.isfinite(leaps)
        starts = np.flatnonzero(is_high & ~np.r_[False, is_high[:-1]])
        events = []
        for row in first + np.sort(starts[np.argsort(-leaps[starts])[:_MOST_SPIKES]]):
            usual = np.median(squares[max(row - _RECENT_STEPS, 0) : row], axis=0)
            order = np.argsort(usual - squares[row])[:_MOST_TENSORS]
            layers = {
                "name": [infos[position].name for position in order],
                "gradient_norm": np.sqrt(squares[row, order]).tolist(),
                "usual_gradient_norm": np.sqrt(usual[order]).tolist(),
            }
            step, tensor = int(table.steps[row - len(squares)]), infos[order[0]].name
            events.append(
                {"step": step, "kind": "gradient spike", "tensor": tensor, "layers": layers}
            )
        return events
