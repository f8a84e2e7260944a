"""The monitor's side of a step: queue its results cheaply, and work through many steps at once."""

import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nearone.engine.engine import Engine
from nearone.engine.groups import GroupTable
from nearone.engine.observer import Norm, Results
from nearone.engine.parameters import ParameterInfo
from nearone.engine.sharding import Sharding
from nearone.engine.signals import DeferredSignals
from nearone.kernels.gpu.transfers import is_capturing
from nearone.kernels.program import RATE
from nearone.kernels.reductions import MAX, SUM
from nearone.monitor.buffers import ParameterBuffers
from nearone.monitor.lifetime import FLUSH_SECONDS, RecordThread
from nearone.monitor.logs import Logs, Values
from nearone.monitor.recorder import Recorder
from nearone.monitor.rollback import Savepoints
from nearone.monitor.state import MonitorState, NonFinite
from nearone.monitor.statistics import Statistics
from nearone.monitor.step_table import StepTable, as_array
from nearone.torch_internals import untraced

# A table is long enough to spread NumPy's overhead, and short enough to stay in cache.
_TABLE_ROWS, _TABLE_STEPS = 16_384, (8, 256)


class _QueuedStep(NamedTuple):
    seconds: float
    results: Results
    gradient_squares: Results
    """Only if clipping stayed on a GPU, where the host has not seen whether it skipped the step."""


class StepObserver:
    """The engine's `Observer`. Each method needs the engine's lock; `exclusive` takes it."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        engine: Engine,
        statistics: Statistics,
        state: MonitorState,
        buffers: ParameterBuffers,
        recorder: Recorder,
        describe: Callable[[], dict[str, Any]],
    ) -> None:
        self._optimizer, self._engine = weakref.ref(optimizer), engine
        self.statistics, self.parameter_buffers, self.recorder = statistics, buffers, recorder
        self._describe = describe
        self._thread: RecordThread | None = None
        self.logs, self.savepoints = Logs(), Savepoints(buffers)
        self.logs.parameter = _being_trained(buffers.infos)
        self._queue: list[_QueuedStep] = []
        self._arrangement: object = None
        self._warning: str | None = None
        self._uses_gpu = self.is_closed = False
        self.resume(state)

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Neither another thread nor a signal's handler may come upon sums that are half done."""
        with self._engine.lock, DeferredSignals(), torch.no_grad(), np.errstate(all="ignore"):
            yield

    @property
    def _optimizer_state(self) -> Mapping[Any, Any]:
        return getattr(self._optimizer(), "state", {})

    def resume(self, state: MonitorState) -> None:
        self.state, self.step_count = state, state.steps
        self._previewed = state.steps
        self._previewed_event: NonFinite | None = None
        self.logs.resume(state.steps)
        self._clock_start: float | None = None
        self._written_at = -math.inf
        self.latest: dict[str, float] = {}
        """The columns of the last step that has been flushed."""

    # What the engine calls

    def planning(self, own: Sequence[ParameterInfo], groups: GroupTable) -> None:
        buffers = self.parameter_buffers
        infos = buffers.whole_model(own)
        places = {id(info.parameter): info.position for info in infos}
        if len(places) < len(infos):
            raise ValueError("A parameter is listed twice; list it once to monitor the run.")
        self.follow_rollback()
        arrangement = groups.options, list(places), [info.group for info in infos]
        # One process may replan alone, and must not then start a collective.
        if arrangement != self._arrangement:
            self.flush()
        self._open_record()
        self.state.renumber(buffers.follow(infos), len(infos))
        if not self.savepoints:  # a state that was saved before the monitor began is this one
            self.optimizer_saved()
        self._arrangement, self._groups = arrangement, groups
        self._places = np.array([places[id(info.parameter)] for info in own], np.intp)
        self._used_groups = sorted({info.group for info in infos})
        self.logs.parameter = _being_trained(infos)
        self._table_steps = int(np.clip(_TABLE_ROWS // max(len(infos), 1), *_TABLE_STEPS))
        # A flush is a collective for shards and a wait for a GPU, so it is kept rare.
        if buffers.sharding or any(info.parameter.is_cuda for info in infos):
            self._table_steps = self.state.window_length
        if self.state.full:
            self.state.conditions.see_plan(infos, groups)

    def buffers(self, info: ParameterInfo) -> Sequence[Tensor]:
        return self.parameter_buffers.for_step(int(self._places[info.position]))

    def stepped(self, results: Results, norm: Norm | None) -> None:
        now, state = perf_counter(), self.state
        if self._clock_start is None:
            self._clock_start = now - state.seconds
        squares = self._copied(norm.squares) if norm and isinstance(norm.total, Tensor) else []
        self._queue.append(_QueuedStep(now - self._clock_start, self._copied(results), squares))
        self.step_count += 1
        self.logs.stepped(self.step_count)
        if state.full:
            self._follow_whole_run()
        if self.recorder.is_inherited:
            self.recorder.is_inherited = False
            self._warning = "this process's steps are not recorded, as the record is its parent's."
        if self.step_count % state.window_length == 0:
            self._end_window()
        elif len(self._queue) >= self._table_steps:
            self.flush()
        elif self._uses_gpu and self._thread and now > self._written_at + FLUSH_SECONDS:
            self._write()
        if self._warning:
            self.warn()

    def _copied(self, results: Results) -> Results:
        copies = []
        for positions, rows in results:
            if isinstance(rows, Tensor):
                if is_capturing(rows):
                    raise RuntimeError(
                        "A monitor cannot see a CUDA graph's replays. Close it first."
                    )
                self._uses_gpu = True
            copy = rows.clone() if isinstance(rows, Tensor) else rows.copy()
            copies.append((self._places[positions], copy))
        return copies

    def _follow_whole_run(self) -> None:
        state, buffers, groups = self.state, self.parameter_buffers, self._groups
        for position in tuple(buffers.unmoved):
            parameter, _, group, _ = buffers.infos[position]
            has_rate = RATE in groups.tensors[group] or groups.table[group, RATE] > 0
            if parameter.grad is not None and has_rate:
                buffers.keep_first_w(position)
        if state.conditions.theorems:
            state.conditions.see_settings(groups, self._used_groups)
            if self.step_count == state.conditions.head_steps:
                self.flush()
                state.sums.keep_head(buffers)

    def skipped(self, gradients: Sequence[Tensor | None]) -> None:
        """The step is not counted. Its event bears the number that it would have had."""
        bad = np.zeros((1, len(self.parameter_buffers.infos)))
        bad[0, self._places] = [
            g is not None and not g.to_dense().isfinite().all() for g in gradients
        ]
        positions = self.parameter_buffers.sharding.combine(bad, [MAX])[0].nonzero()[0]
        self.flush()
        self._note_skip(self.step_count + 1, next(iter(positions), None))
        self.logs.was_skipped = True

    def optimizer_saved(self) -> None:
        with self.exclusive():
            self.savepoints.save(self._optimizer_state, self.state, self._queue)

    # What the monitor calls

    def log(self, values: Values) -> None:
        if self.recorder.writes:
            if self.step_count and not self.recorder.writer:  # between a checkpoint and a step
                with self.exclusive():
                    self._open_record()
            self._uses_gpu |= any(isinstance(value, Tensor) for value in values.values())
            self.logs.add(values)

    def follow_rollback(self) -> None:
        """If the optimizer and the weights are back at a save, supersede the steps since."""
        step = self.savepoints.restored_step(self._optimizer_state, self.step_count)
        if step is not None:
            with self.exclusive():
                self.flush()
                self.recorder.resume(self.recorder.identity())
                self.state, self._queue = self.savepoints.restore(step, self.state)
                self.flush()  # the record has these steps already, and is not open
                self.resume(self.state)

    def flush(self) -> None:
        """Work through the queued steps, and write them and the logs. A collective for shards."""
        with self.exclusive():
            self._flush()

    def warn(self) -> None:
        """Of what a flush has found, which may have been on the record's thread."""
        warning, self._warning = self._warning, None
        if warning:
            warnings.warn(f"nearone: {warning}", RuntimeWarning, stacklevel=2)

    @untraced
    def close_alone(self) -> None:
        """For when the other processes of a sharded run may not be closing too."""
        self.close(with_collectives=not self.parameter_buffers.sharding)

    def close(self, *, with_collectives: bool) -> None:
        with DeferredSignals():
            if self._thread:
                self._thread.stop()
            with self.exclusive():
                if self.is_closed:
                    return
                self.is_closed = True
                if self._engine.observer is self:
                    self._engine.observe(None)
                self.savepoints.clear()
                self.logs.settle()
                try:
                    self._end_window() if with_collectives else self._write()
                finally:
                    self.recorder.close()
        self.warn()

    # From the queue to the record

    def _open_record(self) -> None:
        self.recorder.open(self._describe, self.step_count)
        if self.recorder.writes and not self._thread:
            write, close = self._write_from_thread, self.close_alone
            self._thread = RecordThread(self._optimizer(), self._engine, write, close)

    def _end_window(self) -> None:
        with self.exclusive():
            self._flush()
            if self.state.window.gradient_from_start:
                summary = self.state.summarise_window(self.parameter_buffers)
                if self.recorder.writer:
                    self.recorder.writer.write_window(summary)

    def _write_from_thread(self) -> None:
        if not self._uses_gpu:
            self._write()

    def _write(self) -> None:
        """As much of the queue as can be written with no collective."""
        self._written_at = perf_counter()
        with np.errstate(all="ignore"):
            if self.parameter_buffers.sharding:
                self._preview()
                self._write_logs()
            else:
                self._flush()

    def _preview(self) -> None:
        """Write the rates and the events that this process knows of. Whole rows replace these."""
        first = max(self._previewed, self.state.steps)
        steps, self._previewed = self._queue[first - self.state.steps :], self.step_count
        if not (steps and self.recorder.writer):
            return
        parameters = self.parameter_buffers.infos
        table, columns = self._tabulate(steps, first + 1, Sharding([None] * len(parameters)))
        self.recorder.writer.write_steps(columns, preview=True)
        if not (self.state.non_finite or self._previewed_event) and (
            bad := table.first_non_finite()
        ):
            self._previewed_event = NonFinite(bad[0], parameters[bad[1]].name)
            self._write_event("non-finite gradient", *self._previewed_event)

    def _tabulate(
        self, steps: Sequence[_QueuedStep], first: int, sharding: Sharding
    ) -> tuple[StepTable, dict[str, Any]]:
        table = StepTable([x.results for x in steps], first, self.statistics.reductions, sharding)
        settings = table.setting_columns(self.parameter_buffers.infos, len(self._groups.options))
        return table, {"step": table.steps, "time": [x.seconds for x in steps], **settings}

    def _flush(self) -> None:
        steps, self._queue = self._queue, []
        if steps:
            self.recorder.recover(self.state.steps)
            buffers = self.parameter_buffers
            table, columns = self._tabulate(steps, self.state.steps + 1, buffers.sharding)
            columns |= table.sum_columns()
            self._note_skips_on_gpu(steps)
            self.state.add(table)
            self.state.seconds = steps[-1].seconds
            self.latest = {name: float(values[-1]) for name, values in columns.items()}
            if self.recorder.writer:
                self.recorder.writer.write_steps(columns)
            if not self.state.non_finite and (bad := table.first_non_finite()):
                step, name = bad[0], buffers.infos[bad[1]].name
                self._note_non_finite(step, name)
                self._warning = f"the gradient of {name} was not finite at step {step}."
        self._write_logs()

    def _write_logs(self) -> None:
        if not self.step_count:  # the record opens at the first step
            return
        for name, steps, values in self.logs.drain():
            if self.recorder.writer:
                self.recorder.writer.write_logs(name, steps, values)

    def _note_skips_on_gpu(self, steps: Sequence[_QueuedStep]) -> None:
        if any(step.gradient_squares for step in steps):
            sharding = self.parameter_buffers.sharding
            squares = as_array([x.gradient_squares for x in steps], [0.0], sharding.parameter_count)
            bad = ~np.isfinite(sharding.combine(squares, [SUM])[0])
            for index in bad.any(axis=1).nonzero()[0].tolist():
                self._note_skip(self.state.steps + 1 + index, bad[index].argmax())

    def _note_skip(self, step: int, position: Any) -> None:
        name = None if position is None else self.parameter_buffers.infos[position].name
        if name and not self.state.non_finite:
            self._note_non_finite(step, name)
        self._write_event("skipped step", step, name)

    def _note_non_finite(self, step: int, name: str) -> None:
        self.state.non_finite = NonFinite(step, name)
        if self.state.non_finite != self._previewed_event:
            self._write_event("non-finite gradient", step, name)

    def _write_event(self, kind: str, step: int, tensor: str | None) -> None:
        if self.recorder.writer:
            self.recorder.writer.write_event({"step": step, "kind": kind, "tensor": tensor})


def _being_trained(infos: Sequence[ParameterInfo]) -> Tensor | None:
    parameters = [info.parameter for info in infos]
    with_gradient = (x for x in parameters if x.grad is not None)
    return next(with_gradient, next((x for x in parameters if x.requires_grad), None))
