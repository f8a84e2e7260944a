"""From the steps' results to the monitor's state and its record, many steps at a time."""

import math
from collections.abc import Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from nearone.engine.observer import Results
from nearone.engine.sharding import Sharding
from nearone.kernels.gpu.transfers import fetched
from nearone.kernels.program import Floats
from nearone.kernels.reductions import SUM
from nearone.monitor import events
from nearone.monitor.alarm import Alarm
from nearone.monitor.buffers import ParameterBuffers
from nearone.monitor.logs import Logs
from nearone.monitor.recorder import Recorder
from nearone.monitor.state import MonitorState, NonFinite
from nearone.monitor.statistics import Statistics
from nearone.monitor.step_table import StepTable, as_array


class QueuedStep(NamedTuple):
    seconds: float
    results: Results
    norm: float | Tensor | None
    """The gradient's norm before clipping."""
    gradient_squares: Results
    """Only if clipping stayed on a GPU, where the host has not seen whether it skipped the step."""


class StepQueue:
    """It needs NumPy alone, unless something in it is still on a GPU."""

    def __init__(
        self,
        statistics: Statistics,
        state: MonitorState,
        buffers: ParameterBuffers,
        recorder: Recorder,
    ) -> None:
        self._reductions, self._buffers, self._recorder = statistics.reductions, buffers, recorder
        self.logs, self.alarm = Logs(), Alarm()
        self.steps: list[QueuedStep] = []
        self.dropped: list[tuple[int, float | Tensor]] = []
        """For each gradient that no step took: the step to come, and its largest entry."""
        self.group_count, self.written_at = 0, -math.inf
        self.resume(state)

    def resume(self, state: MonitorState) -> None:
        self.state, self._previewed = state, state.steps
        self.logs.resume(state.steps)
        self.alarm.restart()
        self._spikes = events.SpikeLocator()
        self._non_finite: tuple[int, str] | None = None
        """The first such gradient that a step took, as it was recorded."""
        self.latest: dict[str, float] = {}
        """The columns of the last step that has been flushed."""

    @property
    def step_count(self) -> int:
        return self.state.steps + len(self.steps)

    def flush(self) -> None:
        """Take in the steps, and write them and the logs. It is a collective for shards."""
        steps, self.steps = self.steps, []
        if steps:
            self._recorder.recover(self.state.steps)
            table, columns = self._tabulate(steps, self.state.steps + 1, self._buffers.sharding)
            columns |= table.sum_columns()
            norms = columns["gradient_norm"]
            if any(step.norm is not None for step in steps):
                unclipped = [math.nan if step.norm is None else step.norm for step in steps]
                norms = columns["unclipped_gradient_norm"] = np.array(fetched(unclipped))
            self._note_skips_on_gpu(steps)
            self.state.add(table)
            self.state.seconds = steps[-1].seconds
            self.latest = {name: float(values[-1]) for name, values in columns.items()}
            if self._recorder.writer:
                self._recorder.writer.write_steps(columns)
                self._write_events(self._spikes.spikes(table, self._buffers.infos))
            self.alarm.add_gradient_norms(table.steps, norms)
            if event := events.first_non_finite_gradient(table, self._buffers.infos):
                self._note_non_finite(event)
                first = NonFinite(event["step"], event["tensor"])
                self.state.non_finite = self.state.non_finite or first
        self._write_logs()

    def write(self) -> None:
        """As much as can be written with no collective."""
        self.written_at = perf_counter()
        with np.errstate(all="ignore"):
            if self._buffers.sharding:
                self._preview()
                self._write_logs()
            else:
                self.flush()

    def _preview(self) -> None:
        """Write the rates and the events that this process knows of. Whole rows replace these."""
        first = max(self._previewed, self.state.steps)
        steps, self._previewed = self.steps[first - self.state.steps :], self.step_count
        if not steps:
            return
        infos = self._buffers.infos
        table, columns = self._tabulate(steps, first + 1, Sharding([None] * len(infos)))
        if self._recorder.writer:
            self._recorder.writer.write_steps(columns, preview=True)
        if event := events.first_non_finite_gradient(table, infos):
            del event["layers"]  # the other processes' tensors are not known
            self._note_non_finite(event)

    def _tabulate(
        self, steps: Sequence[QueuedStep], first: int, sharding: Sharding
    ) -> tuple[StepTable, dict[str, Any]]:
        table = StepTable([step.results for step in steps], first, self._reductions, sharding)
        settings = table.setting_columns(self._buffers.infos, self.group_count)
        return table, {"step": table.steps, "time": [step.seconds for step in steps], **settings}

    def _write_logs(self) -> None:
        if not self.step_count:  # the record opens at the first step
            return
        for name, steps, values in self.logs.drain():
            self.alarm.add_logs(name, steps, values, self.step_count)
            if self._recorder.writer:
                self._recorder.writer.write_logs(name, steps, values)
        self.alarm.judge()
        dropped, self.dropped = self.dropped, []
        largest = zip(dropped, fetched([x for _, x in dropped]), strict=True)
        self._write_events([events.skipped_step(at) for (at, _), x in largest if not x < math.inf])

    def _note_non_finite(self, event: events.Event) -> None:
        """Whole rows may show an earlier one than a preview did, on another process."""
        if not self._non_finite or event["step"] < self._non_finite[0]:
            self._non_finite = event["step"], event["tensor"]
            self._write_events([event])
            self.alarm.fire(events.describe_non_finite(event))

    def _note_skips_on_gpu(self, steps: Sequence[QueuedStep]) -> None:
        if any(step.gradient_squares for step in steps):
            sharding = self._buffers.sharding
            squares = as_array([x.gradient_squares for x in steps], [0.0], sharding.parameter_count)
            for index, row in enumerate(sharding.combine(squares, [SUM])[0]):
                if not np.isfinite(row).all():
                    self.alarm.skipped.append(step := self.state.steps + 1 + index)
                    self.note_skip(step, ~np.isfinite(row), row != 0, row)

    def note_skip(self, step: int, is_non_finite: Any, has_gradient: Any, squares: Floats) -> None:
        """Of a step that clipping skipped. Every tensor may be finite, if the norm overflowed."""
        name = None
        if is_non_finite.any():
            infos = self._buffers.infos
            event = events.non_finite_gradient(
                step, infos, is_non_finite, has_gradient, np.sqrt(squares)
            )
            name = event["tensor"]
            if not self.state.non_finite:
                self.state.non_finite = NonFinite(step, name)
                self._write_events([event])
        self._write_events([events.skipped_step(step, name)])

    def _write_events(self, new: Sequence[events.Event]) -> None:
        if self._recorder.writer:
            for event in new:
                self._recorder.writer.write_event(event)
