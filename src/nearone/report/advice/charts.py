"""The chart of a sweep over learning rates."""

from dataclasses import dataclass

from nearone.report.charts import INK, Figure, vertical_line
from nearone.report.line_chart import LineChart


@dataclass
class RateChart(LineChart):
    """Loss against rate. `marks` are the rates that diverged."""

    advised: float | None = None

    def figure(self) -> Figure:
        figure = super().figure()
        layout = figure["layout"]
        rates = sorted({rate for line in self.lines for rate in line.steps.tolist()})
        layout["xaxis"] |= {"type": "log", "tickvals": rates, "tickformat": ".2~g"}
        layout["xaxis"]["title"]["text"] = "learning rate"
        for trace in figure["data"]:
            trace["hovertemplate"] = "rate %{x:.2~g}: loss %{y:.5~g}"
        if self.advised:
            label = {"text": "advised", "textposition": "end", "xanchor": "right"}
            layout["shapes"].append(
                vertical_line(self.advised, INK, dash="dash") | {"label": label}
            )
        return figure
