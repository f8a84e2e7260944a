"""The section on each tensor."""

from collections.abc import Iterator

import numpy as np

from nearone.record import Run
from nearone.report.page import Section, Table
from nearone.report.run.heatmap import Heatmap, shared_decades
from nearone.report.run.layers import Layers, distinct_names, layer_history
from nearone.report.run.overlay import Runs, titled
from nearone.report.text import number, step_range

_COLUMNS = {
    "weight_norm": "Weight norm",
    "gradient_norm": "Gradient norm",
    "update_norm": "Update norm",
    "relative_update": "Update over weight",
    "moved": "Moved",
}
_MAPS = {
    "gradient_norm": ("Gradient norm", "How strongly the loss pulls on each tensor."),
    "relative_update": ("Update over weight", "The share of its size that a step changes."),
}
_MAX_SPIKE_TABLES = 5


def layer_section(runs: Runs) -> Section:
    section = Section(
        "Layers",
        "Each tensor's typical step (the root mean square) in each window of steps. Red is NaN or "
        "infinite, and grey is zero or no gradient. Click a table's heading to sort by it.",
        [],
    )
    histories = {label: layer_history(run) for label, run in runs.items()}
    drawn = {label: layers for label, layers in histories.items() if layers.names}
    for norm, (title, caption) in _MAPS.items():
        decades = shared_decades(layers.norms[norm] for layers in drawn.values())
        for label, layers in drawn.items():
            values = np.where(layers.is_non_finite(norm), np.inf, layers.norms[norm])
            name = titled(title, label, runs)
            section.charts.append(
                Heatmap(name, "exact", caption, layers.names, layers.edges, values, decades)
            )
    for label, run in runs.items():
        for table in *_window_tables(histories[label]), *_event_tables(run):
            table.title = titled(table.title, label, runs)
            section.tables.append(table)
    return section


def _window_tables(layers: Layers) -> Iterator[Table]:
    """The last window and, if that is not finite, the last one that is."""
    if not layers.names:
        return
    finite = np.flatnonzero(~layers.is_non_finite("gradient_norm").any(axis=0))
    for column in sorted({*finite[-1:].tolist(), len(layers.edges) - 2}):
        rows = [
            [name, *(layers.cell(norm, row, column) for norm in _COLUMNS)]
            for row, name in enumerate(layers.names)
            if layers.is_listed[row, column]
        ]
        steps = step_range(layers.edges[column] + 1, layers.edges[column + 1])
        header = ["Tensor", *_COLUMNS.values()]
        yield Table(f"Every tensor over {steps}", "exact", header, rows, folded=True)


def _event_tables(run: Run) -> Iterator[Table]:
    events = [event for event in run.events if event.get("layers")]
    spikes = [event for event in events if event["kind"] == "gradient spike"]
    failures = [event for event in events if event["kind"] == "non-finite gradient"]
    for event in *spikes[-_MAX_SPIKE_TABLES:], *failures[:1]:
        columns = {key: values for key, values in event["layers"].items() if key != "name"}
        rows = [
            [name, *map(number, values)]
            for name, *values in zip(distinct_names(event), *columns.values(), strict=True)
        ]
        header = ["Tensor", *(key.replace("_", " ").capitalize() for key in columns)]
        title = f"Every tensor at the {event['kind']} of step {event['step']:,}"
        yield Table(title, "exact", header, rows, folded=True)
