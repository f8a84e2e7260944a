"""The chart that sets each bound beside its measured value."""

import math
from dataclasses import dataclass

import numpy as np

from nearone.report.charts import (
    FAINT,
    INK,
    Chart,
    Figure,
    axis_scale,
    chart_text,
    layout_for,
    rounded,
    shortened,
)
from nearone.report.run.bounds import RecordedBound
from nearone.report.text import number


@dataclass
class BoundChart(Chart):
    """Each bound on a row, joined to its measured value."""

    bounds: list[RecordedBound]
    colour: str

    def figure(self) -> Figure:
        rows = list(range(len(self.bounds)))
        links = {
            "x": rounded([abs(x) for b in self.bounds for x in (b.measured, b.value, math.nan)]),
            "y": [row for row in rows for _ in range(3)],
            "mode": "lines",
            "line": {"color": FAINT, "width": 2},
            "hoverinfo": "skip",
            "showlegend": False,
        }
        measured = _dots("measured", {b.name: b.measured for b in self.bounds}, "diamond", INK)
        bounds = _dots("bound", {b.name: b.value for b in self.bounds}, "circle", self.colour)
        ticks = [
            f"<b>{chart_text(bound.name)}</b>"
            + ("" if bound.ratio is None else f" {number(bound.ratio)}×")
            + (f"<br>{chart_text(shortened(bound.dominant))}" if bound.dominant else "")
            for bound in self.bounds
        ]
        layout = layout_for(
            110 + 42 * len(rows),
            x=axis_scale(is_log=True),
            y={"tickvals": rows, "ticktext": ticks, "range": [len(rows) - 0.5, -0.5]}
            | {"showgrid": False, "zeroline": False},
        )
        return {"data": [links, measured, bounds], "layout": layout}


def _dots(name: str, by_bound: dict[str, float], symbol: str, colour: str) -> Figure:
    values = list(by_bound.values())
    symbols = [f"{symbol}-open" if value < 0 else symbol for value in values]
    return {
        "name": name,
        "x": rounded(np.abs(values)),
        "y": list(range(len(values))),
        "text": [number(value) for value in values],
        "readings": [f"{bound}: {number(value)}" for bound, value in by_bound.items()],
        "hoverinfo": "text+name",
        "mode": "markers",
        "marker": {"color": colour, "size": 10, "symbol": symbols},
    }
