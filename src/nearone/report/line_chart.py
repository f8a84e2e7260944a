"""Values against steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from nearone.report.charts import (
    ALARM,
    Chart,
    Figure,
    axis_scale,
    chart_text,
    layout_for,
    rounded,
    step_axis,
    vertical_line,
)
from nearone.report.downsampling import Array, extremes, means
from nearone.report.packing import narrowed, pack

WHOLE_UP_TO = 100_000
_THINNED_POINTS, _THINNED_MEANS = 20_000, 2000
_PACKED_FROM = 150
_MARKERS_UP_TO = 60
_LOG_FROM_DECADES = 1.5


@dataclass
class Line:
    """Only its finite values are kept."""

    name: str
    steps: Array
    values: Array
    colour: str
    dash: str = "solid"
    errors: Array | None = None

    def __post_init__(self) -> None:
        if not (finite := np.isfinite(self.values)).all():
            self.steps, self.values = self.steps[finite], self.values[finite]
            self.errors = None if self.errors is None else self.errors[finite]

    def is_covered_by(self, other: "Line") -> bool:
        """Whether the other runs along this one for a good part of its length."""
        sample = slice(None, None, len(self.steps) // 50 + 1)
        places = np.searchsorted(other.steps, self.steps[sample]).clip(max=len(other.steps) - 1)
        with np.errstate(over="ignore"):
            is_equal = np.isclose(other.values[places], self.values[sample], rtol=1e-4, atol=0)
        return bool((is_equal & (other.steps[places] == self.steps[sample])).mean() > 0.1)


@dataclass(frozen=True)
class Mark:
    """A dotted vertical line."""

    step: float
    text: str = ""
    colour: str = ALARM


@dataclass
class LineChart(Chart):
    lines: list[Line]
    scale: Literal["auto", "linear", "log"] = "auto"
    noisy: bool = False  # draws each long line faintly, under its local means
    span: tuple[int, int] | None = None
    marks: Sequence[Mark] = ()
    legend: bool = True
    height: int = 300
    x_axis: Figure = field(default_factory=dict)  # overrides Plotly's settings for that axis
    left_out: str = ""  # a sentence on any lines that are not drawn

    def __post_init__(self) -> None:
        self.lines = [line for line in self.lines if len(line.values)]

    @property
    def is_empty(self) -> bool:
        return not self.lines

    @property
    def thinning(self) -> str:
        longest = max(len(line.values) for line in self.lines)
        if longest <= WHOLE_UP_TO:
            return self.left_out
        bucket = math.ceil(longest / (_THINNED_POINTS // 2 - 1))
        return (
            f"Thinned: a line of over {WHOLE_UP_TO:,} values keeps the lowest and highest of every "
            f"{bucket:,} or fewer, so each spike shows. {self.left_out}"
        )

    def figure(self) -> Figure:
        values = np.concatenate([line.values for line in self.lines])
        is_log = self.scale == "log" or (self.scale == "auto" and spans_decades(values))
        layout = layout_for(self.height, step_axis() | self.x_axis, axis_scale(is_log))
        layout |= {"showlegend": self.legend, "shapes": self._shapes()}
        figure = {"data": list(map(self._trace, range(len(self.lines)))), "layout": layout}
        if self.span:
            first, last = self.span
            margin = max((last - first) / 50, 0.5)
            layout["xaxis"]["range"] = [first - margin, last + margin]
        if values.min() == values.max():  # Plotly would label a constant 0.999 as 1
            layout["yaxis"] |= {"tickvals": rounded(values[:1]), "ticktext": [f"{values[0]:.10g}"]}
        return figure | {"follows": True}  # the y axis follows a zoom

    def _shapes(self) -> list[Figure]:
        shapes = []
        for index, mark in enumerate(self.marks):
            shapes.append(vertical_line(mark.step, mark.colour, dash="dot"))
            if mark.text:
                is_late = self.span and mark.step > sum(self.span) / 2
                label: Figure = {"text": chart_text(mark.text), "font": {"color": mark.colour}}
                label |= {"textposition": "end", "textangle": 0, "yanchor": "top", "padding": 4}
                label["xanchor"] = "right" if is_late else "left"
                shapes[-1] |= {"label": label, "y1": 1 - 0.08 * (index % 6)}  # a row for each
        return shapes

    def _trace(self, index: int) -> Figure:
        line = self.lines[index]
        # A line that others are drawn over is made wider, so that it shows around them.
        extra = 3 * min(sum(map(line.is_covered_by, self.lines[index + 1 :])), 4)
        trace: Figure = {
            "name": chart_text(line.name),
            "legendgroup": chart_text(line.name),
            "mode": "lines+markers" if len(line.values) <= _MARKERS_UP_TO else "lines",
            "line": {"color": line.colour, "width": 1.7 + extra, "dash": line.dash},
            "marker": {"size": 5 + extra},
            **self._points(line),
        }
        trace["hovertemplate"] = f"step %{{x:,.0f}}: %{{y:.{trace['digits']}~g}}"
        return trace

    def _points(self, line: Line) -> Figure:
        steps, values = line.steps, line.values
        if len(values) < _PACKED_FROM:
            points: Figure = {"x": steps.tolist(), "y": rounded(values)}
            if line.errors is not None:
                points["error_y"] = {"array": rounded(line.errors), "thickness": 1, "width": 0}
            return points | {"digits": 6 if narrowed(values).itemsize == 4 else 10}
        points = {"noisy": self.noisy}
        if len(values) > WHOLE_UP_TO:
            if self.noisy:
                points["means"] = _packed(*(means(a, _THINNED_MEANS) for a in (steps, values)))
            kept = extremes(values, _THINNED_POINTS)
            steps, values = steps[kept], values[kept]
        packed = _packed(steps, values)
        return points | {"packed": packed, "digits": 6 if packed["y"]["width"] == 4 else 10}


def _packed(steps: Array, values: Array) -> Figure:
    return {"x": pack(steps.astype(np.float64), differences=True), "y": pack(narrowed(values))}


def spans_decades(values: Array) -> bool:
    positive = values[values > 0]
    # A few zeros, as at the ends of a schedule, are not worth giving up the log scale for.
    if values.min() < 0 or len(positive) < 0.99 * len(values):
        return False
    return math.log10(positive.max()) - math.log10(positive.min()) > _LOG_FROM_DECADES
