"""Per-tensor norms over a run's windows, and the tensors that stand out."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nearone.record import Run

NORMS = ("weight_norm", "gradient_norm", "update_norm", "moved")
EXPLOSION_FACTOR = 100


@dataclass(frozen=True)
class Layers:
    """Each norm has a row a tensor and a column a window; NaN where there is no value."""

    names: list[str]
    edges: NDArray[np.int64]  # the step before the first window, then each window's last
    norms: dict[str, NDArray[np.float64]]


def layer_history(run: Run) -> Layers:
    windows = [window for window in run.windows if window.get("layers")]
    names = list(dict.fromkeys(name for window in windows for name in window["layers"]["name"]))
    row_of = {name: row for row, name in enumerate(names)}
    norms = {norm: np.full((len(names), len(windows)), np.nan) for norm in NORMS}
    for column, window in enumerate(windows):
        rows = np.array([row_of[name] for name in window["layers"]["name"]], int)
        for norm in NORMS:
            norms[norm][rows, column] = window["layers"][norm]
    edges = [w["first_step"] - 1 for w in windows[:1]] + [w["step"] for w in windows]
    return Layers(names, np.array(edges), norms)


def exploding(run: Run) -> list[str]:
    """Tensors whose weights or gradient ended non-finite, or far above their own earlier median."""
    layers = layer_history(run)
    weights, gradients = layers.norms["weight_norm"], layers.norms["gradient_norm"]
    return [
        name
        for name, weight, gradient in zip(layers.names, weights, gradients, strict=True)
        if not np.isfinite(weight[-1])
        or np.isinf(gradient[-1])
        or _has_soared(weight)
        or _has_soared(gradient)
    ]


def _has_soared(history: NDArray[np.float64]) -> bool:
    earlier = history[:-1][history[:-1] > 0]
    return len(earlier) > 0 and bool(history[-1] / EXPLOSION_FACTOR > np.median(earlier))
