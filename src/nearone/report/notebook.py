"""A card and a small chart for a notebook's cell, without scripts: a page would add megabytes."""

from typing import Any

import numpy as np

from nearone.report.downsampling import extremes
from nearone.report.line_chart import LineChart, spans_decades
from nearone.report.page import Card, render
from nearone.report.text import number

_WIDTH, _HEIGHT = 640, 170


def cell(card: Card, chart: LineChart | None = None) -> str:
    sketch = None if chart is None or chart.is_empty else _sketch(chart)
    return render("notebook.html", card=card, sketch=sketch, width=_WIDTH, height=_HEIGHT)


def _sketch(chart: LineChart) -> dict[str, Any]:
    values = np.concatenate([line.values for line in chart.lines])
    is_log = spans_decades(values)
    low, high = values[values > 0].min() if is_log else values.min(), values.max()
    scaled = np.log if is_log else np.asarray
    first, last = chart.span or (0, 1)

    def x(steps: Any) -> Any:
        return np.interp(steps, [first, last], [0, _WIDTH]).round(1)

    lines = []
    for line in chart.lines:
        kept = extremes(line.values, _WIDTH)
        kept = kept.repeat(2) if len(kept) == 1 else kept  # which draws a dot
        y = np.interp(scaled(line.values[kept].clip(low)), scaled([low, high]), [_HEIGHT, 0])
        points = zip(x(line.steps[kept]), y.round(1), strict=True)
        lines.append((line.name, " ".join(f"{across},{down}" for across, down in points)))
    return {
        "title": chart.title + (" (log scale)" if is_log else ""),
        "lines": lines,
        "marks": [(mark.text, float(x(mark.step))) for mark in chart.marks],
        **{"low": number(low), "high": number(high), "first": f"{first:,}", "last": f"{last:,}"},
    }
