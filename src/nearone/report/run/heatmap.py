"""A value for each tensor and window."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from nearone.report.charts import Chart, Figure, chart_text, layout_for, shortened, step_axis
from nearone.report.downsampling import Array, bucket_starts
from nearone.report.packing import pack

_MAX_CELLS = 100_000
_MAX_TICKS = 36
_MAX_DECADES = 8


@dataclass
class Heatmap(Chart):
    """Coloured by the logarithm. NaN stands for no value, and inf for a non-finite one."""

    names: list[str]
    edges: Array  # the steps between which the columns lie
    values: Array
    decades: tuple[float, float]  # the ends of the colour scale

    @property
    def _starts(self) -> Array:
        return bucket_starts(len(self.edges) - 1, max(_MAX_CELLS // len(self.names), 1))

    @property
    def thinning(self) -> str:
        merged = math.ceil((len(self.edges) - 1) / len(self._starts))
        return f"Thinned: a cell shows the largest of up to {merged} windows." if merged > 1 else ""

    def figure(self) -> Figure:
        rows, starts = len(self.names), self._starts
        cells = np.fmax.reduceat(self.values, starts, axis=1)
        cells = np.where(np.isinf(cells), cells, cells.clip(max=np.finfo(np.float32).max))
        names = [chart_text(name) for name in self.names]
        every = math.ceil(rows / _MAX_TICKS)
        low, high = self.decades
        ticks = np.linspace(low, high, 5)
        trace = {
            "type": "heatmap",
            "x": self.edges[[*starts, -1]].tolist(),
            "y": names,
            "cells": pack(cells.astype(np.float32)),
            "zmin": low,
            "zmax": high,
            "colorscale": "Viridis",
            "colorbar": {"thickness": 10, "outlinewidth": 0, "tickvals": ticks.tolist()}
            | {"ticktext": [f"{10**tick:.2g}" for tick in ticks]},
            "hoverongaps": False,
            "hovertemplate": "%{y}<br>near step %{x:,.0f}: %{text}<extra></extra>",
        }
        layout = layout_for(
            110 + 15 * max(min(rows, _MAX_TICKS), 6),
            x=step_axis() | {"showgrid": False},
            y={
                "type": "category",
                "autorange": "reversed",
                "showgrid": False,
                "tickvals": names[::every],
                "ticktext": [chart_text(shortened(name)) for name in self.names[::every]],
            },
        )
        return {"data": [trace], "layout": layout | {"plot_bgcolor": "var(--empty)"}}


def shared_decades(maps: Iterable[Array]) -> tuple[float, float]:
    """One colour scale for several maps. A blow-up does not flatten the rest into one colour."""
    values = np.concatenate([[], *(each.ravel() for each in maps)])
    decades = np.log10(values[(values > 0) & np.isfinite(values)])
    if not len(decades):
        return -1.0, 1.0
    middle = float(np.median(decades))
    low = max(float(decades.min()), middle - _MAX_DECADES / 2)
    high = min(float(decades.max()), middle + _MAX_DECADES / 2, 300)
    return min(low, high - 0.5), high
