"""The monitor's side of a step: collect its rows cheaply, and work through them in blocks."""

import atexit
import threading
import warnings
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from time import perf_counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nearone.kernels.program import COEFFICIENT_COUNT
from nearone.monitor.block import Block, table_of
from nearone.monitor.bounds import head_steps
from nearone.monitor.course import Course
from nearone.monitor.recorder import Recorder
from nearone.monitor.statistics import Statistics
from nearone.monitor.tracks import Tracks
from nearone.optim.entries import Entry
from nearone.optim.groups import GroupTable
from nearone.optim.plan import Gradients, Results

# A block is long enough to spread NumPy's overhead, and short enough to stay in cache.
_FLUSH_SECONDS = 1.0
_BLOCK_ROWS, _BLOCK_STEPS = 16_384, (8, 256)


class StepObserver:
    """`digest` and `finish` may be called from any thread, the rest from the one that trains."""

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
        self._logs: deque[tuple[str, int, float | Tensor]] = deque()
        self.finished = threading.Event()
        self.resume(course)

    def keep_record_fresh(self, optimizer: object) -> None:
        """Write every second, steps or none, and finish once the optimizer or the program ends.

        A `__del__` could not do that: the collector may run it in the middle of any other code.
        """
        alive = weakref.ref(optimizer)

        def flush() -> None:
            while alive() is not None and not self.finished.wait(_FLUSH_SECONDS):
                self.digest()
            self.finish()

        threading.Thread(target=flush, name="nearone", daemon=True).start()
        atexit.register(self.finish)

    def finish(self, *, with_last_window: bool = True) -> None:
        with self.lock:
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
        self._clock_start: float | None = None
        self.latest: dict[str, float] = {}
        """The columns of the last step that has been digested."""

    def planned(self, entries: Sequence[Entry], groups: GroupTable) -> None:
        if len({id(entry.parameter) for entry in entries}) < len(entries):
            raise ValueError("A parameter is listed twice; list it once to monitor the run.")
        with self.lock:
            self.digest()
            self.recorder.open(self.info, self.step_count)
            self.course.renumber(self.tracks.follow(entries), len(entries))
            methods = [reading.method for reading in groups.readings]
            self._has_beta2 = [method.rule.has_beta2 for method in methods]
            self._decoupled = [methods[entry.group].decay == "decoupled" for entry in entries]
            self._groups, self._used_groups = groups, sorted({entry.group for entry in entries})
            self._block_steps = int(np.clip(_BLOCK_ROWS // max(len(entries), 1), *_BLOCK_STEPS))
            if self.tracks.spread:  # a digest is then a collective, so it waits for the window
                self._block_steps = self.course.window_length
            if self.course.full:
                self.course.conditions.see_plan(entries, groups)

    def vectors(self, entry: Entry) -> Mapping[str, Tensor]:
        with self.lock:
            return self.tracks.vectors(entry)

    def stepped(self, results: Results, gradients: Gradients) -> None:
        now, course = perf_counter(), self.course
        if self._clock_start is None:
            self._clock_start = now - course.seconds
        # Rows from a card are a new tensor at each step; the CPU's are reused.
        kept = [(at, rows if isinstance(rows, Tensor) else rows.copy()) for at, rows in results]
        self._steps.append((now - self._clock_start, kept))
        self.step_count += 1
        if course.full:
            self._follow_whole_run(gradients)
        if self.step_count % course.window_length == 0:
            self.end_window()
        elif len(self._steps) >= self._block_steps:
            self.digest()

    def _follow_whole_run(self, gradients: Gradients) -> None:
        course, tracks = self.course, self.tracks
        for position in tuple(tracks.unweighted):
            rate = self._groups.settings(tracks.entries[position].group).lr
            if gradients[position] is not None and (isinstance(rate, Tensor) or rate > 0):
                tracks.keep_first_w(position)
        if course.conditions.theorems:
            course.conditions.see_settings(self._groups, self._used_groups)
            if self.step_count == head_steps(course.conditions):
                with self.lock:
                    self.digest()
                    course.ledger.keep_head(tracks)

    def skipped(self, gradients: Gradients) -> None:
        """The step is not counted. Its event bears the number that it would have had."""
        pairs = zip(self.tracks.entries, gradients, strict=True)
        bad = (e.name for e, g in pairs if g is not None and not g.to_dense().isfinite().all())
        name, step = next(bad, None), self.step_count + 1
        with self.lock:
            self.digest()
            events = self.course.flag(step, name) if name else []
            self._write_events([*events, {"step": step, "kind": "skipped step", "tensor": name}])

    def log(self, name: str, value: float | Tensor) -> None:
        if self.step_count and self.recorder.writes:
            self._logs.append((name, self.step_count, value))

    def end_window(self) -> None:
        with self.lock, torch.no_grad(), np.errstate(all="ignore"):
            self.digest()
            if self.course.window.gradient_from_start:
                summary = self.course.summarise_window(self.tracks)
                if self.recorder.writer:
                    self.recorder.writer.write_window(summary)

    def digest(self) -> None:
        """Work through the steps and the logs that are waiting."""
        with self.lock, np.errstate(all="ignore"):
            steps, logs = _drain(self._steps), _drain(self._logs)
            found = self._digest_steps(*zip(*steps, strict=True)) if steps else None
            if self.recorder.writer:
                by_name = defaultdict(list)
                for name, step, value in logs:
                    by_name[name].append((step, float(value)))
                for name, pairs in by_name.items():
                    self.recorder.writer.write_logs(name, *zip(*pairs, strict=True))
        if found:
            warnings.warn(f"nearone: {found}", RuntimeWarning, stacklevel=2)

    def _digest_steps(self, times: Sequence[float], results: Sequence[Results]) -> str | None:
        totals, entries = self.statistics.totals, self.tracks.entries
        table = table_of(results, totals, len(entries))
        self.tracks.spread.combine(table[COEFFICIENT_COUNT:], list(totals.values()))
        block = Block(table, totals, self.course.steps + 1)
        self.course.add(block, self.tracks, self._decoupled)
        self.course.seconds = times[-1]
        columns: dict[str, Any] = {"step": block.steps, "time": times}
        columns |= block.columns(entries, self._has_beta2)
        self.latest = {name: float(values[-1]) for name, values in columns.items()}
        if self.recorder.writer:
            self.recorder.writer.write_steps(columns)
        if not self.course.non_finite and (bad := block.first_non_finite()):
            step, name = bad[0], entries[bad[1]].name
            self._write_events(self.course.flag(step, name))
            return f"the gradient of {name} was not finite at step {step}."
        return None

    def _write_events(self, events: Sequence[dict[str, Any]]) -> None:
        if self.recorder.writer:
            for event in events:
                self.recorder.writer.write_event(event)


def _drain(queue: deque[Any]) -> list[Any]:
    return [queue.popleft() for _ in range(len(queue))]
