"""Per-tensor norms over a run's windows."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearone.record import Run
from nearone.report.text import number

NORMS = ("weight_norm", "gradient_norm", "update_norm", "moved")


@dataclass(frozen=True)
class Layers:
    """Each norm has a row a tensor and a column a window; NaN where there is no value."""

    names: list[str]
    edges: NDArray[np.int64]  # the step before the first window, then each window's last
    norms: dict[str, NDArray[np.float64]]
    is_listed: NDArray[np.bool_]
    is_spoilt: NDArray[np.bool_]  # there a NaN is a value, and not the lack of one

    def is_non_finite(self, norm: str) -> NDArray[np.bool_]:
        values = self.norms[norm]
        return np.isinf(values) | (np.isnan(values) & self.is_spoilt)

    def cell(self, norm: str, row: int, column: int) -> str:
        value = self.norms[norm][row, column]
        return number(None if np.isnan(value) and not self.is_spoilt[row, column] else value)


def distinct_names(window: dict[str, Any]) -> list[str]:
    """The window's tensor names, with repeats numbered: one optimizer may train two models."""
    names: list[str] = window["layers"]["name"]
    if len(set(names)) == len(names):
        return names
    seen: Counter[str] = Counter()
    distinct = []
    for name in names:
        seen[name] += 1
        distinct.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return distinct


def layer_history(run: Run) -> Layers:
    windows = [window for window in run.windows if window.get("layers")]
    names_by_window = [distinct_names(window) for window in windows]
    names = list(dict.fromkeys(chain.from_iterable(names_by_window)))
    row_of = {name: row for row, name in enumerate(names)}
    norms = {norm: np.full((len(names), len(windows)), np.nan) for norm in NORMS}
    is_listed = np.zeros((len(names), len(windows)), bool)
    for column, window in enumerate(windows):
        rows = np.array([row_of[name] for name in names_by_window[column]], int)
        is_listed[rows, column] = True
        for norm in NORMS:
            norms[norm][rows, column] = window["layers"].get(norm, np.nan)
    edges = [w["first_step"] - 1 for w in windows[:1]] + [w["step"] for w in windows]
    weights = norms["weight_norm"]
    with np.errstate(all="ignore"):
        norms["relative_update"] = np.where(weights == 0, np.nan, norms["update_norm"] / weights)
    # A tensor that has not moved has had no gradient, even in a window that went non-finite.
    went_non_finite = np.array([w.get("phase") == "non-finite" for w in windows], bool)
    is_spoilt = is_listed & went_non_finite & (norms["moved"] != 0)
    return Layers(names, np.array(edges), norms, is_listed, is_spoilt)
