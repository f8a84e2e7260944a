"""The monitor's side of a step: follow the engine, queue each step's results, and end windows."""

import math
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nearone.engine.engine import Engine
from nearone.engine.groups import GroupTable
from nearone.engine.observer import Norm, Results
from nearone.engine.parameters import ParameterInfo
from nearone.engine.signals import DeferredSignals
from nearone.kernels.gpu.transfers import is_capturing
from nearone.kernels.program import LR_COLUMN
from nearone.kernels.reductions import MAX, SUM
from nearone.monitor.alarm import CHECK_STEPS
from nearone.monitor.buffers import ParameterBuffers
from nearone.monitor.lifetime import FLUSH_SECONDS, RecordThread
from nearone.monitor.logs import Values
from nearone.monitor.recorder import Recorder
from nearone.monitor.rollback import Savepoints
from nearone.monitor.state import MonitorState
from nearone.monitor.statistics import Reported, Statistics
from nearone.monitor.step_queue import QueuedStep, StepQueue
from nearone.torch_internals import local, untraced

# A flush takes enough steps to spread NumPy's overhead, and few enough to stay in cache.
_FLUSH_ROWS, _FLUSH_STEPS = 16_384, (8, 256)
_GRADIENT_SQUARE = len(Reported._fields)  # the first total in a row of results


class StepObserver:
    """The engine's `Observer`. The engine's lock guards all of its state."""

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
        self._optimizer, self._engine, self._describe = weakref.ref(optimizer), engine, describe
        self.statistics, self._buffers, self.recorder = statistics, buffers, recorder
        self.queue = StepQueue(statistics, state, buffers, recorder)
        self.queue.logs.follow([info.parameter for info in buffers.infos])
        self.queue.logs.resume(state.steps)
        self._savepoints = Savepoints(buffers)
        self.hooks = ExitStack()
        """What `close` removes from the optimizer."""
        self._thread: RecordThread | None = None
        self._arrangement: object = None
        self._clock_start: float | None = None
        self._uses_gpu = self._was_loaded = self.is_closed = False

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """Neither another thread nor a signal's handler may come upon sums that are half done."""
        with self._engine.lock, DeferredSignals(), torch.no_grad(), np.errstate(all="ignore"):
            yield

    # What the engine calls

    def planning(self, own: Sequence[ParameterInfo], groups: GroupTable) -> None:
        buffers, queue = self._buffers, self.queue
        infos = buffers.whole_model(own)
        places = {id(info.parameter): info.position for info in infos}
        if len(places) < len(infos):
            raise ValueError("A parameter is listed twice; list it once to monitor the run.")
        # Without a step count, weights that have merely not moved would pass for restored ones.
        if self._was_loaded or all(options.stores_step for options in groups.options):
            self._follow_rollback()
        self._was_loaded = False
        arrangement = groups.options, list(places), [info.group for info in infos]
        # One process may replan alone, and must not then start a collective.
        if arrangement != self._arrangement:
            self.flush()
        self._open_record()
        queue.state.renumber(buffers.follow(infos), len(infos))
        if not self._savepoints:  # a state that was saved before the monitor began is this one
            self.optimizer_saved()
        self._arrangement, self._groups = arrangement, groups
        self._places = np.array([places[id(info.parameter)] for info in own], np.intp)
        self._used_groups = sorted({info.group for info in infos})
        queue.logs.follow([info.parameter for info in infos])
        queue.group_count = len(groups.options)
        self._flush_steps = int(np.clip(_FLUSH_ROWS // max(len(infos), 1), *_FLUSH_STEPS))
        if buffers.sharding:  # a flush is then a collective
            self._flush_steps = queue.state.window_length
        if queue.state.full:
            queue.state.conditions.see_plan(infos, groups)

    def buffers(self, info: ParameterInfo) -> Sequence[Tensor]:
        return self._buffers.for_step(int(self._places[info.position]))

    def stepped(self, results: Results, norm: Norm | None) -> None:
        now, queue, total = perf_counter(), self.queue, norm and norm.total
        if self._clock_start is None:
            self._clock_start = now - queue.state.seconds
        squares = self._copied(norm.squares) if norm and isinstance(total, Tensor) else []
        queue.steps.append(
            QueuedStep(now - self._clock_start, self._copied(results), total, squares)
        )
        step = queue.step_count
        queue.logs.stepped(step)
        if queue.state.full:
            self._follow_whole_run(step)
        if step % queue.state.window_length == 0:
            self.end_window()
        elif len(queue.steps) >= self._flush_steps:
            self.flush()
        is_checked = step % CHECK_STEPS == 0 and queue.alarm.is_due(self._norm_of(results, total))
        if is_checked or (
            self._uses_gpu and self._thread and now > queue.written_at + FLUSH_SECONDS
        ):
            queue.write()
        if self.recorder.is_inherited:
            self.recorder.is_inherited = False
            message = "nearone: this process's steps are not recorded: the record is its parent's."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        queue.alarm.warn()

    def _copied(self, results: Results) -> Results:
        copies = []
        for own, rows in results:
            positions = self._places[own] if self._engine.zero_finder.zero else own
            if isinstance(rows, np.ndarray):
                copies.append((positions, rows.copy()))
            elif is_capturing(rows):
                raise RuntimeError("A monitor cannot see a CUDA graph's replays. Close it first.")
            else:
                copies.append((positions, rows.clone()))
                self._uses_gpu = True
        return copies

    def _norm_of(self, results: Results, unclipped: float | Tensor | None) -> float:
        """The gradient's, or NaN if that would take a wait or a collective."""
        if self._uses_gpu or self._buffers.sharding:
            return math.nan
        squares = (np.add.reduce(rows[:, _GRADIENT_SQUARE]) for _, rows in results)
        return math.sqrt(sum(squares)) if unclipped is None else float(unclipped)

    def _follow_whole_run(self, step: int) -> None:
        state, buffers, groups = self.queue.state, self._buffers, self._groups
        for position in tuple(buffers.unmoved):
            parameter, _, group, _ = buffers.infos[position]
            has_rate = LR_COLUMN in groups.tensors[group] or groups.table[group, LR_COLUMN] > 0
            if parameter.grad is not None and has_rate:
                buffers.keep_first_w(position)
        if state.conditions.theorems:
            state.conditions.see_settings(groups, self._used_groups)
            if step == state.conditions.head_steps:
                self.flush()
                state.sums.keep_head(buffers)

    def skipped(self, gradients: Sequence[Tensor | None]) -> None:
        """The step is not counted."""
        figures = np.zeros((3, len(self._buffers.infos)))
        for position, gradient in zip(self._places, gradients, strict=True):
            if gradient is not None:
                dense = gradient.detach().to_dense()
                figures[:, position] = not dense.isfinite().all(), 1, dense.norm().item() ** 2
        is_non_finite, has_gradient, squares = self._buffers.sharding.combine(
            figures, [MAX, MAX, SUM]
        )
        self.flush()
        self.queue.note_skip(
            self.queue.step_count + 1, is_non_finite > 0, has_gradient > 0, squares
        )
        self.queue.logs.skipped()

    def optimizer_saved(self) -> None:
        with self.exclusive():
            self._savepoints.save(self._optimizer_state, self.queue.state, self.queue.steps)

    def optimizer_loaded(self) -> None:
        self._was_loaded = True
        self._engine.drop_plan()

    # What the monitor and its hooks call

    def log(self, values: Values) -> None:
        if self.recorder.is_live and not self.recorder.writer and self.queue.step_count:
            with self.exclusive():  # between a checkpoint and the next step
                self._open_record()
        for value in values.values():
            self._uses_gpu |= type(value) is not float
        self.queue.alarm.note(values)
        self.queue.logs.add(values)

    def skipped_by_scaler(self) -> None:
        """GradScaler expects some overflows, so this is no fault of the run."""
        with self._engine.lock:
            self.queue.dropped.append((self.queue.step_count + 1, math.inf))
            self.queue.logs.skipped()

    def after_zero_grad(self) -> None:
        with self._engine.lock:
            self.queue.logs.zeroed()

    def before_zero_grad(self) -> None:
        """Note a gradient that no step took. That is the only sign of a skip by GradScaler."""
        with self._engine.lock:
            if self.queue.logs.has_waiting_gradient():
                gradients = (local(info.parameter.grad) for info in self._buffers.infos)
                dense = [g for g in gradients if g is not None and g.numel() and not g.is_sparse]
                largest = torch.nn.utils.get_total_norm(dense, math.inf)
                self._uses_gpu |= not largest.is_cpu
                entry = largest.item() if largest.is_cpu else largest
                self.queue.dropped.append((self.queue.step_count + 1, entry))
            self.queue.logs.settle()

    @property
    def _optimizer_state(self) -> Mapping[Any, Any]:
        return getattr(self._optimizer(), "state", {})

    def _follow_rollback(self) -> None:
        """If the optimizer and the weights are back at a save, supersede the steps since."""
        queue = self.queue
        step = self._savepoints.restored_step(self._optimizer_state, queue.step_count)
        if step is not None:
            with self.exclusive():
                queue.flush()
                self.recorder.resume(self.recorder.identity())
                queue.state, queue.steps = self._savepoints.restore(step, queue.state)
                queue.flush()  # the record has these steps already, and is not open
                queue.resume(queue.state)
                self._clock_start = None

    def resume(self, state: MonitorState, record: list[str | None]) -> None:
        """Go on from a checkpoint."""
        self.recorder.resume(record)
        self._savepoints.clear()
        self.queue.resume(state)
        self._clock_start = None

    def flush(self) -> None:
        with self.exclusive():
            self.queue.flush()

    def end_window(self) -> None:
        """Record the open window as it stands. It is a collective for shards."""
        with self.exclusive():
            self.queue.flush()
            if self.queue.state.window.gradient_from_start:
                summary = self.queue.state.summarise_window(self._buffers)
                if self.recorder.writer:
                    self.recorder.writer.write_window(summary)

    # Its lifetime; see `lifetime.py`

    def _open_record(self) -> None:
        self.recorder.open(self._describe, self.queue.step_count)
        if self.recorder.is_live and not self._thread:
            write, close = self._write_from_thread, self.close_alone
            self._thread = RecordThread(self._optimizer(), self._engine, write, close)

    def _write_from_thread(self) -> None:
        if not self._uses_gpu:
            self.queue.write()

    @untraced
    def close_alone(self) -> None:
        """For when the other processes of a sharded run may not be closing too."""
        self.close(with_collectives=not self._buffers.sharding)

    def close(self, *, with_collectives: bool) -> None:
        with DeferredSignals():
            if self._thread:
                self._thread.stop()
            with self.exclusive():
                if self.is_closed:
                    return
                self.is_closed = True
                self._engine.set_observer(None)
                self.hooks.close()
                self._savepoints.clear()
                self.queue.logs.settle()
                try:
                    (self.end_window if with_collectives else self.queue.write)()
                finally:
                    self.recorder.close()
        self.queue.alarm.warn()
