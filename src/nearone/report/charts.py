"""Line charts and heatmaps as Plotly figures in plain data, and the style of all charts."""

import html
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from nearone.report.downsampling import Array, bucket_starts, extremes, means
from nearone.report.text import printable

Figure = dict[str, Any]
Label = Literal["exact", "estimate", "bound"]

INK, GRID, ALARM = "#1f2933", "#e8ebef", "#c62828"
_PALETTE = ("#2563c9", "#e07b00", "#0f9170", "#9347b8", "#d1477a", "#3aa6d0", "#8a6d3b", "#66727f")
_MEAN_POINTS = 150
_MARKERS_UP_TO = 40
_LOG_FROM_DECADES = 1.5
_HEATMAP_COLUMNS = 120
_HEATMAP_TICKS = 36
_TICK_CHARACTERS = 30


def colour(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


@dataclass
class Line:
    name: str
    steps: Array
    values: Array
    colour: str
    dash: str = "solid"
    errors: Array | None = None


@dataclass
class Chart:
    title: str
    label: Label
    caption: str

    def figure(self, points: int) -> Figure:
        """The chart, with about `points` points for each unit of its `weight`."""
        raise NotImplementedError

    @property
    def weight(self) -> int:
        """Its share of the points that a page has room for. 0 if it has nothing to draw."""
        return 1


@dataclass
class LineChart(Chart):
    lines: list[Line]
    scale: Literal["auto", "linear", "log"] = "auto"
    noisy: bool = False  # draws each long line faintly, under its local means
    levels: Sequence[str] = ()  # names for the values 0, 1, ...
    span: tuple[int, int] | None = None
    alarms: Sequence[float] = ()  # each gets a red vertical line
    legend: bool = True
    height: int = 300
    x_axis: Figure = field(default_factory=dict)  # overrides Plotly's settings for that axis

    def __post_init__(self) -> None:
        self.lines = [line for line in self.lines if np.isfinite(line.values).any()]

    @property
    def weight(self) -> int:
        return len(self.lines)

    def figure(self, points: int) -> Figure:
        traces = [trace for line in self.lines for trace in self._traces(line, points)]
        values = np.concatenate([line.values[np.isfinite(line.values)] for line in self.lines])
        traces.sort(key=lambda trace: trace.get("opacity", 1))  # the faint ones go underneath
        is_log = self.scale == "log" or (self.scale == "auto" and _spans_decades(values))
        x_axis = {"title": {"text": "step", "standoff": 6}} | self.x_axis
        layout = layout_for(self.height, x_axis, axis_scale(is_log))
        if self.span:
            first, last = self.span
            margin = max((last - first) / 50, 0.5)
            layout["xaxis"]["range"] = [first - margin, last + margin]
        if self.levels:
            count = len(self.levels)
            layout["yaxis"] |= {
                "tickvals": list(range(count)),
                "ticktext": list(self.levels),
                "range": [-0.5, count - 0.5],
                "zeroline": False,
            }
            layout |= {"scattermode": "group", "scattergap": 0.5}  # equal marks side by side
        elif values.min() == values.max():  # Plotly would label a constant 0.999 as 1
            layout["yaxis"] |= {"tickvals": rounded(values[:1]), "ticktext": [f"{values[0]:.10g}"]}
        layout["showlegend"] = self.legend
        layout["shapes"] = [vertical_line(step, ALARM, dash="dot") for step in self.alarms]
        return {"data": traces, "layout": layout}

    def _traces(self, line: Line, points: int) -> list[Figure]:
        finite = np.flatnonzero(np.isfinite(line.values))
        values = line.values[finite]
        kept = finite[extremes(values, points)]
        trace: Figure = {
            "name": chart_text(line.name),
            "legendgroup": chart_text(line.name),
            "x": line.steps[kept].tolist(),
            "y": rounded(line.values[kept]),
            "mode": "lines+markers" if len(kept) <= _MARKERS_UP_TO else "lines",
            "line": {"color": line.colour, "width": 1.7, "dash": line.dash},
            "marker": {"size": 5},
            "hovertemplate": "step %{x:,.0f}: %{y:.10~g}",
        }
        if self.levels:
            trace |= {"mode": "markers", "marker": {"size": 7}, "hovertemplate": "step %{x:,.0f}"}
            trace["orientation"] = "h"
        if line.errors is not None and len(kept) <= _MEAN_POINTS:
            trace["error_y"] = {"array": rounded(line.errors[kept]), "thickness": 1, "width": 0}
        if not self.noisy or len(finite) <= 2 * _MEAN_POINTS:
            return [trace]
        count = min(_MEAN_POINTS, points // 4)
        mean = trace | {
            "x": rounded(means(line.steps[finite], count)),
            "y": rounded(means(values, count)),
            "hovertemplate": "mean near step %{x:,.0f}: %{y:.6~g}",
        }
        faint = {"opacity": 0.3, "showlegend": False, "line": trace["line"] | {"width": 1}}
        return [trace | faint, mean]


def _spans_decades(values: Array) -> bool:
    positive = values[values > 0]
    # A few zeros, as at the ends of a schedule, are not worth giving up the log scale for.
    if values.min() < 0 or len(positive) < 0.99 * len(values):
        return False
    return math.log10(positive.max()) - math.log10(positive.min()) > _LOG_FROM_DECADES


@dataclass
class Heatmap(Chart):
    """Positive values by name and step, coloured by their logarithm."""

    names: list[str]
    edges: Array  # the steps between which the columns lie
    values: Array

    @property
    def weight(self) -> int:
        return 1 + len(self.names) // 40

    def figure(self, points: int) -> Figure:
        rows = len(self.names)
        room = 4 * points * self.weight // rows  # a cell is a quarter of a point's bytes
        starts = bucket_starts(len(self.edges) - 1, min(max(room, 1), _HEATMAP_COLUMNS))
        with np.errstate(divide="ignore"):
            decades = np.log10(np.fmax.reduceat(self.values, starts, axis=1)).round(2)
        names = [chart_text(name) for name in self.names]
        every = -(-rows // _HEATMAP_TICKS)
        trace = {
            "type": "heatmap",
            "x": self.edges[[*starts, -1]].tolist(),
            "y": names,
            "z": [rounded(row) for row in decades],
            "colorscale": "Viridis",
            "colorbar": {"thickness": 10, "outlinewidth": 0, "title": {"text": "log₁₀"}},
            "hoverongaps": False,
            "hovertemplate": "%{y}<br>near step %{x:,.0f}: 10<sup>%{z}</sup><extra></extra>",
        }
        layout = layout_for(
            110 + 15 * max(min(rows, _HEATMAP_TICKS), 6),
            x={"title": {"text": "step", "standoff": 6}, "showgrid": False},
            y={
                "type": "category",
                "autorange": "reversed",
                "showgrid": False,
                "tickvals": names[::every],
                "ticktext": [chart_text(shortened(name)) for name in self.names[::every]],
            },
        )
        return {"data": [trace], "layout": layout | {"plot_bgcolor": "#d9dde2"}}


def layout_for(height: int, x: Figure, y: Figure) -> Figure:
    axis = {"gridcolor": GRID, "zerolinecolor": "#aab3bd", "automargin": True}
    return {
        "height": height,
        "margin": {"l": 48, "r": 12, "t": 24, "b": 36},
        "font": {"family": "system-ui, sans-serif", "size": 11, "color": "#52606d"},
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "tracegroupgap": 0},
        "hoverlabel": {"namelength": -1},
        "xaxis": axis | {"zeroline": False} | x,
        "yaxis": axis | {"ticklabelstandoff": 4} | y,
    }


def vertical_line(x: float, colour: str, **style: str) -> Figure:
    line = {"color": colour, "width": 1, **style}
    return {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line}


def axis_scale(is_log: bool) -> Figure:
    if not is_log:
        return {"type": "linear", "exponentformat": "power"}
    return {"type": "log", "nticks": 5, "exponentformat": "power", "minorloglabels": "complete"}


def chart_text(text: str) -> str:
    """Plotly reads tags and entities in every label."""
    return html.escape(printable(text), quote=False)


def shortened(name: str) -> str:
    return name if len(name) <= _TICK_CHARACTERS else "…" + name[1 - _TICK_CHARACTERS :]


def rounded(values: Array | list[float]) -> list[float | None]:
    """Ten digits keep the page small and still tell a β from one. JSON has no NaN."""
    return [float(f"{x:.10g}") if math.isfinite(x) else None for x in np.asarray(values).tolist()]
