"""The chart of estimates with their intervals."""

from dataclasses import dataclass

from nearone.report.charts import (
    INK,
    Chart,
    Figure,
    axis_scale,
    chart_text,
    colour,
    layout_for,
    rounded,
    vertical_line,
)
from nearone.report.study.text import estimate
from nearone.study.intervals import Interval

_SYMBOLS = ("circle", "square", "diamond", "triangle-up")
_ROW_FILL = 0.7


@dataclass
class IntervalChart(Chart):
    """Estimates with their intervals, in named rows. Each series maps a row's name to one."""

    series: dict[str, dict[str, Interval]]
    rows: list[str]
    axis: str
    is_log: bool = False
    neutral: float | None = None  # gets a vertical line

    def __post_init__(self) -> None:
        self.series = {name: intervals for name, intervals in self.series.items() if intervals}
        self.rows = [row for row in self.rows if any(row in s for s in self.series.values())]

    @property
    def is_empty(self) -> bool:
        return not self.rows

    def figure(self) -> Figure:
        count = len(self.rows)
        layout = layout_for(
            110 + count * (14 + 6 * len(self.series)),
            x=axis_scale(self.is_log)
            | {"tickformat": ".3~g", "title": {"text": chart_text(self.axis), "standoff": 6}},
            y={"tickvals": list(range(count)), "ticktext": list(map(chart_text, self.rows))}
            | {"range": [count - 0.5, -0.5], "showgrid": False, "zeroline": False},
        )
        layout["shapes"] = [
            {"type": "rect", "xref": "paper", "x0": 0, "x1": 1, "y0": row - 0.5, "y1": row + 0.5}
            | {"fillcolor": INK, "opacity": 0.04, "line": {"width": 0}, "layer": "below"}
            for row in range(0, count, 2)
        ]
        if self.neutral is not None:
            layout["shapes"].append(vertical_line(self.neutral, INK))
        traces = [self._trace(index, name) for index, name in enumerate(self.series)]
        return {"data": traces, "layout": layout | {"showlegend": True}}

    def _trace(self, index: int, name: str) -> Figure:
        intervals = self.series[name].values()
        shift = _ROW_FILL * ((index + 0.5) / len(self.series) - 0.5)
        return {
            "name": chart_text(name),
            "x": rounded([interval.value for interval in intervals]),
            "y": [self.rows.index(row) + shift for row in self.series[name]],
            "error_x": {
                "array": rounded([interval.high - interval.value for interval in intervals]),
                "arrayminus": rounded([interval.value - interval.low for interval in intervals]),
            }
            | {"thickness": 1.3, "width": 0},
            "text": list(map(estimate, intervals)),
            "readings": [f"{row}: {estimate(each)}" for row, each in self.series[name].items()],
            "hoverinfo": "text+name",
            "mode": "markers",
            "marker": {"color": colour(index), "size": 6, "symbol": _SYMBOLS[index]},
        }
