"""The monitor's side of a step: collect its rows cheaply, and work through them in blocks."""

import atexit
import threading
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nearone.kernels.gpu.transfers import is_capturing
from nearone.kernels.program import COEFFICIENT_COUNT, Reduction
from nearone.monitor.block import Block, table_of, take_skip_marks
from nearone.monitor.bounds import head_steps
from nearone.monitor.course import Course
from nearone.monitor.logs import Logs, Values
from nearone.monitor.recorder import Recorder
from nearone.monitor.statistics import Statistics
from nearone.monitor.tracks import Tracks
from nearone.optim import interrupts
from nearone.optim.entries import Entry
from nearone.optim.groups import GroupTable
from nearone.optim.guard import Gradients
from nearone.optim.plan import Results

_FLUSH_SECONDS = 1.0
# A block is long enough to spread NumPy's overhead, and short enough to stay in cache.
_BLOCK_ROWS, _BLOCK_STEPS = 16_384, (8, 256)


class StepObserver:
    """It is called from the thread that trains, and shares its lock with one that writes."""

    def __init__(
        self,
        statistics: Statistics,
        course: Course,
        tracks: Tracks,
        recorder: Recorder,
        info: Callable[[], dict[str, Any]],
    ) -> None:
        self.statistics, self.tracks, self.recorder, self.info = statistics, tracks, recorder, info
        self.lock = threading.RLock()
        self._steps: deque[tuple[float, Results]] = deque()
        self.logs = Logs()
        self._arrangement: object = None
        self._stream: Any = None
        self._warning: str | None = None
        self.finished = threading.Event()
        self.resume(course)

    @contextmanager
    def undisturbed(self) -> Iterator[None]:
        """Neither the other thread nor Ctrl-C may come upon steps that are half digested."""
        with interrupts.Deferred(), self.lock:
            yield

    def keep_record_fresh(self, optimizer: object) -> None:
        """Write every second, steps or none, and finish once the optimizer or the program ends.

        A `__del__` could not do that: the collector may run it in the middle of any other code.
        """
        alive = weakref.ref(optimizer)

        def flush() -> None:
            while alive() is not None and not self.finished.wait(_FLUSH_SECONDS):
                self._digest_quietly()
            self.finish()

        threading.Thread(target=flush, name="nearone", daemon=True).start()
        atexit.register(self.finish)

    def finish(self, *, with_last_window: bool = True) -> None:
        with self.undisturbed():
            if self.finished.is_set():
                return
            self.finished.set()
            atexit.unregister(self.finish)
            try:
                if with_last_window:
                    self.end_window()
            finally:
                self.recorder.close()

    def resume(self, course: Course) -> None:
        self.course, self.step_count = course, course.steps
        self.logs.start_row(resumed=True)
        self._clock_start: float | None = None
        self.latest: dict[str, float] = {}
        """The columns of the last step that has been digested."""

    def planned(self, own: Sequence[Entry], groups: GroupTable) -> None:
        entries = self.tracks.whole_model(own)
        places = {id(entry.parameter): entry.position for entry in entries}
        if len(places) < len(entries):
            raise ValueError("A parameter is listed twice; list it once to monitor the run.")
        methods = [reading.method for reading in groups.readings]
        arrangement = methods, list(places), [entry.group for entry in entries]
        with self.lock:
            # One process may replan alone, and must not then start a collective.
            if arrangement != self._arrangement:
                self.digest()
            self.recorder.open(self.info, self.step_count)
            self.course.renumber(self.tracks.follow(entries), len(entries))
            self._arrangement = arrangement
            self._places = np.array([places[id(entry.parameter)] for entry in own], np.intp)
            self._has_beta2 = [method.rule.has_beta2 for method in methods]
            self._decoupled = [methods[entry.group].decay == "decoupled" for entry in entries]
            self._groups, self._used_groups = groups, sorted({entry.group for entry in entries})
            self._block_steps = int(np.clip(_BLOCK_ROWS // max(len(entries), 1), *_BLOCK_STEPS))
            # A digest is a collective for shards and a wait for a card, so it is kept rare.
            if self.tracks.spread or any(entry.parameter.is_cuda for entry in entries):
                self._block_steps = self.course.window_length
            if self.course.full:
                self.course.conditions.see_plan(entries, groups)

    def vectors(self, entry: Entry) -> Mapping[str, Tensor]:
        with self.lock:
            return self.tracks.vectors(self.tracks.entries[self._places[entry.position]])

    def stepped(self, results: Results) -> None:
        now, course = perf_counter(), self.course
        if self._clock_start is None:
            self._clock_start = now - course.seconds
        for _, rows in results:
            if isinstance(rows, Tensor) and rows.is_cuda:
                if is_capturing(rows):
                    raise RuntimeError(
                        "A monitor cannot see a CUDA graph's replays. Close it first."
                    )
                self._stream = torch.cuda.current_stream(rows.device)
        kept = [
            (self._places[at], rows.clone() if isinstance(rows, Tensor) else rows.copy())
            for at, rows in results
        ]
        self._steps.append((now - self._clock_start, kept))
        self.step_count += 1
        self.logs.start_row()
        if course.full:
            self._follow_whole_run()
        if self.step_count % course.window_length == 0:
            self.end_window()
        elif len(self._steps) >= self._block_steps or self._warning:
            self.digest()

    def _follow_whole_run(self) -> None:
        course, tracks = self.course, self.tracks
        for position in tuple(tracks.unweighted):
            parameter, _, group, _ = tracks.entries[position]
            rate = self._groups.settings(group, parameter.device).lr
            if parameter.grad is not None and (isinstance(rate, Tensor) or rate > 0):
                tracks.keep_first_w(position)
        if course.conditions.theorems:
            course.conditions.see_settings(self._groups, self._used_groups)
            if self.step_count == head_steps(course.conditions):
                with self.lock:
                    self.digest()
                    course.ledger.keep_head(tracks)

    def skipped(self, gradients: Gradients) -> None:
        """The step is not counted. Its event bears the number that it would have had."""
        bad = np.zeros((1, len(self.tracks.entries)))
        bad[0, self._places] = [
            g is not None and not g.to_dense().isfinite().all() for g in gradients
        ]
        positions = self.tracks.spread.combine(bad, ["max"])[0].nonzero()[0]
        with self.lock:
            self.digest()
            self._note_skip(self.step_count + 1, next(iter(positions), None))
        self.logs.skips.was_tried = True

    def _note_skip(self, step: int, position: int | None) -> None:
        name = None if position is None else self.tracks.entries[position].name
        events = self.course.flag(step, name) if name else []
        self._write_events([*events, {"step": step, "kind": "skipped step", "tensor": name}])

    def log(self, values: Values) -> None:
        if not (self.step_count and self.recorder.writes):
            return
        if not self.recorder.writer:  # between a checkpoint and the next step
            with self.undisturbed():
                self.recorder.open(self.info, self.step_count)
        self.logs.add(self.step_count, values)

    def end_window(self) -> None:
        with self.undisturbed(), torch.no_grad(), np.errstate(all="ignore"):
            self.digest()
            if self.course.window.gradient_from_start:
                summary = self.course.summarise_window(self.tracks)
                if self.recorder.writer:
                    self.recorder.writer.write_window(summary)

    def digest(self) -> None:
        """Work through the steps and the logs that are waiting, and warn of what they show."""
        self._digest_quietly()
        warning, self._warning = self._warning, None
        if warning:
            warnings.warn(f"nearone: {warning}", RuntimeWarning, stacklevel=2)

    def _digest_quietly(self) -> None:
        # On the training's own stream, so that a card has written what is fetched from it.
        stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        with self.undisturbed(), np.errstate(all="ignore"), stream:
            if steps := [self._steps.popleft() for _ in range(len(self._steps))]:
                self.recorder.recover(self.course.steps)
                self._digest_steps(*zip(*steps, strict=True))
            for name, numbers, values in self.logs.drain():
                if self.recorder.writer:
                    self.recorder.writer.write_logs(name, numbers, values)

    def _digest_steps(self, times: Sequence[float], results: Sequence[Results]) -> None:
        totals, entries = self.statistics.totals, self.tracks.entries
        table = table_of(results, totals, len(entries))
        shared: list[Reduction] = ["max"] * COEFFICIENT_COUNT  # the same wherever they are not NaN
        self.tracks.spread.combine(table, [*shared, *totals.values()])
        for index, position in take_skip_marks(table).items():
            self._note_skip(self.course.steps + 1 + index, position)
        block = Block(table, totals, self.course.steps + 1)
        self.course.add(block, self._decoupled)
        self.course.seconds = times[-1]
        columns: dict[str, Any] = {"step": block.steps, "time": times}
        columns |= block.columns(entries, self._has_beta2)
        self.latest = {name: float(values[-1]) for name, values in columns.items()}
        if self.recorder.writer:
            self.recorder.writer.write_steps(columns)
        if not self.course.non_finite and (bad := block.first_non_finite()):
            step, name = bad[0], entries[bad[1]].name
            self._write_events(self.course.flag(step, name))
            self._warning = f"the gradient of {name} was not finite at step {step}."

    def _write_events(self, events: Sequence[dict[str, Any]]) -> None:
        if self.recorder.writer:
            for event in events:
                self.recorder.writer.write_event(event)
