"""Starting, resuming and appending to a record."""

import secrets
import weakref
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from nearone.record import folder, segment
from nearone.record.appender import Appender
from nearone.record.encoding import encode_line, encode_rows
from nearone.record.errors import RecordError
from nearone.record.folder import StrPath


class RecordWriter:
    """Appends to one run; get one from `create` or `resume`. Not thread-safe.

    Each write reaches the OS before it returns. One that the OS refuses warns, and never raises.
    """

    def __init__(self, path: StrPath, header: segment.Header) -> None:
        run_folder = Path(path).absolute()  # the program may change directory later
        folder.check_writable(run_folder)
        run_folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as resources:
            resources.enter_context(closing(folder.lock(run_folder)))
            _claim(run_folder, header)
            self._appender = Appender(segment.start_segment(run_folder, header))
            resources.callback(self._appender.close)
            self._release = weakref.finalize(self, resources.pop_all().close)
        self._release.atexit = False  # callers' own exit handlers may still have data to write
        self._lineage = header.lineage
        self._last_steps = dict.fromkeys([segment.STEPS, segment.PREVIEWS], header.after_step)
        self._tables: dict[str, dict[frozenset[str], tuple[str, list[str]]]] = defaultdict(dict)
        self._log_indices: dict[str, int] = {}

    @classmethod
    def create(cls, path: StrPath, info: dict[str, Any], run_id: str) -> Self:
        """Start a run in a new or empty folder."""
        return cls(path, segment.Header(run_id, secrets.token_hex(8), None, 0, info))

    @classmethod
    def resume(
        cls, path: StrPath, info: dict[str, Any], run_id: str, steps: int, lineage: str
    ) -> Self:
        """Continue from a checkpoint taken after `steps` steps, under the writer `lineage`.

        What was recorded after it is superseded. A folder with no run starts one at `steps + 1`.
        """
        return cls(path, segment.Header(run_id, secrets.token_hex(8), lineage, steps, info))

    @property
    def lineage(self) -> str:
        """This writer's identity, to keep in checkpoints."""
        return self._lineage

    def has_lost_its_folder(self) -> bool:
        return self._appender.has_lost_its_folder()

    def write_steps(self, columns: Mapping[str, ArrayLike], *, preview: bool = False) -> None:
        """Append one row a step. The columns are equally long, and "step" increases.

        A `preview` has the few columns that are known early, and holds until the whole row comes.
        """
        steps, pattern = np.asarray(columns["step"]), segment.PREVIEWS if preview else segment.STEPS
        if not len(steps):
            return
        if steps[0] <= self._last_steps[pattern] or (steps[1:] <= steps[:-1]).any():
            raise ValueError(f"Steps must increase, starting after {self._last_steps[pattern]}.")
        file, names = self._table_for(pattern, columns)
        self._append(file, encode_rows(np.array([columns[name] for name in names], float).T))
        self._last_steps[pattern] = int(steps[-1])

    def write_logs(self, name: str, steps: ArrayLike, values: ArrayLike) -> None:
        """Record the user's values for any steps. The last one for a name and step wins."""
        if name not in self._log_indices:
            self._append(segment.LOG_NAMES, encode_line(name), droppable=False)
            self._log_indices[name] = len(self._log_indices)
        indices = np.full(np.shape(steps), self._log_indices[name])
        self._append(segment.LOGS, encode_rows(np.array([indices, steps, values], float).T))

    def write_window(self, window: dict[str, Any]) -> None:
        """Record a window's results, replacing an earlier window with the same "first_step"."""
        self._append(segment.WINDOWS, encode_line(window))

    def write_event(self, event: dict[str, Any]) -> None:
        self._append(segment.EVENTS, encode_line(event))

    def close(self) -> None:
        """Let go of the folder. Closing twice is harmless."""
        self._release()

    def _table_for(self, pattern: str, columns: Mapping[str, ArrayLike]) -> tuple[str, list[str]]:
        key, tables = frozenset(columns), self._tables[pattern]
        if key not in tables:
            file = pattern.replace("*", str(len(tables) + 1))
            self._append(file, encode_line(list(columns)), droppable=False)
            tables[key] = file, list(columns)
        return tables[key]

    def _append(self, file: str, data: bytes, *, droppable: bool = True) -> None:
        if not self._release.alive:
            raise ValueError("This record is closed.")
        self._appender.append(file, data, droppable=droppable)


def _claim(run_folder: Path, header: segment.Header) -> None:
    """Make the folder this run's, or raise if it is another's."""
    if not folder.holds_run(run_folder):
        folder.write_manifest(run_folder, header.run_id)
    elif header.parent is None:
        raise FileExistsError(
            f"{run_folder} already holds a run. Choose another folder, delete that one, or "
            "continue it by loading the monitor's state_dict before the first step."
        )
    elif folder.read_run_id(run_folder) != header.run_id:
        raise RecordError(
            f"{run_folder / folder.MANIFEST} belongs to another run than this checkpoint. "
            "Resume into the checkpoint's own folder, or into a new one."
        )
