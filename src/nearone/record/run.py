"""Reading a record: following the chain of segments, and joining them into one history."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearone.record import folder
from nearone.record.errors import RecordError, damaged
from nearone.record.segment import Columns, Segment, read_segment


@dataclass(frozen=True)
class _Span:
    """What a segment recorded for the steps in (after, through]."""

    segment: Segment
    after: float
    through: float

    def holds(self, step: Any) -> Any:
        return (self.after < step) & (step <= self.through)

    def tables(self) -> list[Columns]:
        tables = []
        for table in self.segment.tables:
            start, stop = np.searchsorted(table["step"], [self.after, self.through], "right")
            if start < stop:
                tables.append({name: column[start:stop] for name, column in table.items()})
        return tables

    def logs(self) -> Iterator[tuple[str, NDArray[np.int64], NDArray[np.float64]]]:
        """Each logged name with its steps and values, in the order of writing."""
        indices, steps, values = self.segment.logs
        held = np.flatnonzero(self.holds(steps))
        held = held[np.argsort(indices[held], kind="stable")]
        edges = np.searchsorted(indices[held], np.arange(len(self.segment.log_names) + 1))
        for name, (start, stop) in zip(self.segment.log_names, pairwise(edges), strict=True):
            if start < stop:
                yield name, steps[held[start:stop]].astype(np.int64), values[held[start:stop]]

    def parse(self, texts: list[bytes]) -> list[dict[str, Any]]:
        return [entry for entry in map(json.loads, texts) if self.holds(entry["step"])]


class Run:
    """A snapshot of a recorded run, from `load_run`.

    Attributes:
        path, name: its folder, and that folder's name.
        info: what the latest writer said of the optimizer and the monitor.
        lineage: that writer's identity.
        steps: one array a column, one row a step; NaN where a column has no value.
        logged: the columns of `steps` that the user logged.
        first_nan: for those that were ever logged as NaN, the first such step.
    """

    def __init__(self, path: Path, spans: list[_Span], cut_off: list[_Span]) -> None:
        self.path = path
        self.name = path.name
        self.info: dict[str, Any] = spans[-1].segment.header.info if spans else {}
        self.lineage = spans[-1].segment.header.lineage if spans else ""
        self.steps = _join([table for span in spans for table in span.tables()])
        self.logged: list[str] = []
        self.first_nan: dict[str, int] = {}
        columns, first_nan = _align_logs(spans, self.steps["step"])
        for name, values in columns.items():
            column = name
            while column in self.steps:
                column = f"logged/{column}"
            self.steps[column] = values
            self.logged.append(column)
            if name in first_nan:
                self.first_nan[column] = first_nan[name]
        self._spans = spans
        self._cut_off = cut_off

    @cached_property
    def windows(self) -> list[dict[str, Any]]:
        """Each window's results, in order."""
        latest = {
            window["first_step"]: window
            for span in self._spans
            for window in span.parse(span.segment.windows)
        }
        return [latest[first_step] for first_step in sorted(latest)]

    @cached_property
    def events(self) -> list[dict[str, Any]]:
        events = (event for span in self._spans for event in span.parse(span.segment.events))
        return sorted(events, key=lambda event: event["step"])

    @cached_property
    def superseded(self) -> list["Run"]:
        """What resuming from an earlier checkpoint left out of this history, one Run a writer."""
        parts = [Run(self.path, [span], []) for span in self._cut_off]
        return [part for part in parts if len(part.steps["step"]) or part.windows or part.events]

    def __repr__(self) -> str:
        return f"<Run {self.name!r}: {len(self.steps['step'])} steps>"

    def _repr_html_(self) -> str:
        """For notebooks. The report is a layer above this one, so it loads only now."""
        return str(import_module("nearone.report.run").notebook_html(self))


def load_run(path: folder.StrPath, *, lineage: str | None = None) -> Run:
    """Read the run in a folder, even while it is being written.

    The history is that of the latest writer, or of the one with this `lineage`.
    """
    run_folder = Path(path).resolve()
    if not (run_folder / folder.MANIFEST).is_file():
        raise FileNotFoundError(f"{path} holds no run: {_why_no_run(Path(path))}.")
    run_id = folder.read_run_id(run_folder)
    segments = {
        segment.header.lineage: segment
        for segment in map(read_segment, folder.numbered(run_folder, folder.SEGMENTS))
    }
    if any(segment.header.run_id != run_id for segment in segments.values()):
        raise damaged(run_folder / folder.MANIFEST, "its run_id is not that of its segments")
    if lineage is None:
        lineage = next(reversed(segments), None)
    elif lineage not in segments:
        raise RecordError(f"{path} has no lineage {lineage!r}. It has {', '.join(segments)}.")

    history: list[_Span] = []
    through = math.inf
    while lineage in segments:
        segment = segments[lineage]
        history.insert(0, _Span(segment, -math.inf, through))
        through = min(through, segment.header.after_step)
        lineage = segment.header.parent
    kept = {span.segment.header.lineage: span.through for span in history}
    cut_off = [_Span(each, kept.get(name, -math.inf), math.inf) for name, each in segments.items()]
    return Run(run_folder, history, cut_off)


def _why_no_run(path: Path) -> str:
    if not path.exists():
        return "it does not exist"
    if inner := sorted(filter(folder.holds_run, path.glob("*"))):
        return f"give a run inside it, such as {inner[0]}"
    return f"it has no {folder.MANIFEST}. Give the folder a Monitor wrote"


def _join(tables: list[Columns]) -> Columns:
    """Stack tables whose columns may differ, in order of step. A whole row replaces a preview."""
    columns: Columns = {"step": np.empty(0)}
    widths = np.repeat([len(table) for table in tables], [len(table["step"]) for table in tables])
    if len(tables) == 1:  # the usual case needs no copy
        columns |= tables[0]
    else:
        for name in dict.fromkeys(name for table in tables for name in table):
            columns[name] = np.concatenate(
                [t[name] if name in t else np.full(len(t["step"]), np.nan) for t in tables]
            )
    steps = columns["step"] = columns["step"].astype(np.int64)
    if (steps[1:] <= steps[:-1]).any():  # previews, or a return to an earlier set of columns
        order = np.lexsort((-widths, steps))
        order = order[np.diff(steps[order], prepend=-1) > 0]
        columns = {name: column[order] for name, column in columns.items()}
    return columns


def _align_logs(spans: list[_Span], steps: NDArray[np.int64]) -> tuple[Columns, dict[str, int]]:
    """One column a logged name, and the first step at which each was logged as NaN.

    A value whose step has no row (yet) is left out.
    """
    columns: Columns = defaultdict(lambda: np.full(len(steps), np.nan))
    nan_rows = defaultdict(list)
    for span in spans if len(steps) else ():
        for name, logged_steps, values in span.logs():
            rows = np.searchsorted(steps, logged_steps).clip(max=len(steps) - 1)
            if (has_row := steps[rows] == logged_steps).any():
                rows, values = rows[has_row], values[has_row]
                columns[name][rows] = values  # of repeated rows, the last one stays
                nan_rows[name].append(rows[np.isnan(values)])
    first_nan = {}
    for name, parts in nan_rows.items():
        rows = np.concatenate(parts)
        if len(rows := rows[np.isnan(columns[name][rows])]):  # those that no later value replaced
            first_nan[name] = int(steps[rows.min()])
    return columns, first_nan
