"""What all charts share. A chart is a Plotly figure in plain data, which chart.js completes."""

import html
import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from nearone.report.downsampling import Array
from nearone.report.text import printable

Figure = dict[str, Any]
Label = Literal["exact", "estimate", "bound"]

# page.css gives each colour a value for the light theme and one for the dark.
INK, FAINT, ALARM = "var(--ink)", "var(--faint)", "var(--broken)"
COLOURS = 12
_TICK_CHARACTERS = 26


def colour(index: int) -> str:
    return f"var(--line-{index % COLOURS})"


@dataclass
class Chart:
    title: str
    label: Label
    caption: str

    def figure(self) -> Figure:
        raise NotImplementedError

    @property
    def is_empty(self) -> bool:
        return False

    @property
    def thinning(self) -> str:
        """A sentence on what it leaves out, if anything. It is then not labelled exact."""
        return ""


def layout_for(height: int, x: Figure, y: Figure) -> Figure:
    axis = {"gridcolor": "var(--grid)", "zerolinecolor": FAINT, "automargin": True}
    return {
        "height": height,
        "margin": {"l": 40, "r": 12, "t": 16, "b": 36},
        "font": {"family": "system-ui, sans-serif", "size": 11, "color": "var(--muted)"},
        "paper_bgcolor": "var(--card)",
        "plot_bgcolor": "var(--card)",
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "tracegroupgap": 0},
        "hoverlabel": {"namelength": -1, "bgcolor": "var(--card)", "font": {"color": INK}},
        "xaxis": axis | {"zeroline": False} | x,
        "yaxis": axis | {"ticklabelstandoff": 4, "fixedrange": True} | y,
    }


def step_axis() -> Figure:
    return {"title": {"text": "step", "standoff": 6}, "tickformat": ",.12~g", "tickangle": 0}


def vertical_line(x: float, colour: str, **style: str) -> Figure:
    line = {"color": colour, "width": 1, **style}
    return {"type": "line", "x0": x, "x1": x, "yref": "paper", "y0": 0, "y1": 1, "line": line}


def axis_scale(is_log: bool) -> Figure:
    """Ticks read as Python prints numbers: 20, 0.005 or 1e-7."""
    if is_log:
        return {"type": "log", "nticks": 6, "tickformat": "~g"}
    return {"type": "linear", "tickformat": ".9~g"}


def chart_text(text: str) -> str:
    """Plotly reads tags and entities in every label."""
    return html.escape(printable(text), quote=False)


def shortened(name: str) -> str:
    return name if len(name) <= _TICK_CHARACTERS else "…" + name[1 - _TICK_CHARACTERS :]


def rounded(values: Array | list[float]) -> list[float | None]:
    """Ten digits keep the page small and still tell a β from one. JSON has no NaN."""
    return [float(f"{x:.10g}") if math.isfinite(x) else None for x in np.asarray(values).tolist()]
