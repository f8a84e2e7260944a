"""Open a monitor's record at the right place: new, or after a checkpoint."""

import os
import secrets
import shutil
import tempfile
import warnings
import weakref
import zlib
from collections.abc import Callable
from multiprocessing.util import Finalize
from os import PathLike
from pathlib import Path
from typing import Any

from nearone.engine.sharding import is_first_rank
from nearone.record import RecordError, RecordWriter, Run, check_writable, holds_run, load_run
from nearone.record.folder import read_run_id

_open: "weakref.WeakSet[Recorder]" = weakref.WeakSet()
_inherited: list[RecordWriter | None] = []
"""In a forked child, its parent's writers. They are kept, since collecting one would close it."""


def _disown_records() -> None:
    for recorder in _open:
        _inherited.append(recorder.writer)
        recorder.is_inherited, recorder._is_elsewhere = recorder.is_live, True
        recorder.writer = recorder._path = None
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_records)


class Recorder:
    """The folder is opened at the first step, since a checkpoint may be loaded before then.

    Without a path it is a temporary one, so that the run can be diagnosed and no memory grows.
    """

    def __init__(self, path: str | PathLike[str] | None) -> None:
        self.is_temporary = path is None
        self._temporary_root: Path | None = None
        self._is_elsewhere = not is_first_rank()
        self._path = None if path is None or self._is_elsewhere else Path(path).absolute()
        if self._path:
            check_writable(self._path)
        self.writer: RecordWriter | None = None
        self._run_id: str | None = None if self._is_elsewhere else secrets.token_hex(8)
        self._lineage: str | None = None
        self._info: dict[str, Any] = {}
        self._is_stalled = False
        self.is_inherited = False
        """Whether this is a forked child of the process that writes the record."""

    @property
    def is_live(self) -> bool:
        """Whether someone may be reading the record as it grows."""
        return self._path is not None and not self.is_temporary

    def open(self, info: Callable[[], dict[str, Any]], steps: int) -> None:
        if self.writer or self._is_stalled:
            return
        if self.is_temporary and not self._is_elsewhere:
            self._choose_temporary_path()
        if not self._path:
            return
        path = self._path
        if self._run_id is None:  # the checkpoint is from a rank that did not see the record
            found = (read_run_id(path), load_run(path).lineage) if holds_run(path) else None
            self._run_id, self._lineage = found or (secrets.token_hex(8), "")
        self._info = info()
        _open.add(self)
        try:
            self._start(path, self._run_id, steps)
        except FileExistsError:
            raise
        except OSError as error:
            self._stall(error)

    def _choose_temporary_path(self) -> None:
        if not self._temporary_root:
            try:
                self._temporary_root = root = Path(tempfile.mkdtemp(prefix="nearone-"))
            except OSError:  # nobody asked for a record, so the training goes on without one
                self._is_stalled = True
                return
            Finalize(self, shutil.rmtree, [root, True], exitpriority=-1)
        self._run_id = self._run_id or secrets.token_hex(8)
        self._path = self._temporary_root / str(zlib.crc32(self._run_id.encode())) / "run"

    def load(self) -> Run:
        if not (self._path and holds_run(self._path)):
            raise ValueError(
                "This monitor has no record: it has seen no step, or another process writes it. "
                "Take a step first, or ask on the first rank."
            )
        return load_run(self._path)

    def recover(self, steps: int) -> None:
        """If the folder is gone, or could not be opened before, record the steps after `steps`."""
        if self.is_temporary:
            return
        if self.writer and self.writer.has_lost_its_folder():
            self.close()
            _warn(f"{self._path} was deleted or moved. Its record starts anew at step {steps + 1}.")
        elif not self._is_stalled:
            return
        if self._path and self._run_id:
            self._lineage = self._lineage or ""  # the failed start may have claimed the folder
            try:
                self._start(self._path, self._run_id, steps)
            except (OSError, RecordError) as error:
                self._stall(error)

    def _start(self, path: Path, run_id: str, steps: int) -> None:
        if self._lineage is None:
            self.writer = RecordWriter.create(path, self._info, run_id)
        else:
            self.writer = RecordWriter.resume(path, self._info, run_id, steps, self._lineage)
        self._lineage, self._is_stalled = self.writer.lineage, False

    def _stall(self, error: Exception) -> None:
        if not (self._is_stalled or self.is_temporary):
            _warn(f"training goes on without a record until {self._path} can be used: {error}")
        self._is_stalled = True

    def close(self) -> None:
        if self.writer:
            self.writer.close()
        self.writer, self._is_stalled = None, False

    def identity(self) -> list[str | None]:
        """Which run this is and which branch of it, for a checkpoint."""
        return [self._run_id, self._lineage or ""]

    def resume(self, identity: list[str | None]) -> None:
        """Continue that run and branch, from the step that the next `open` names."""
        self.close()
        run_id, self._lineage = identity
        self._run_id = None if self._is_elsewhere else run_id


def _warn(message: str) -> None:
    warnings.warn(f"nearone: {message}", RuntimeWarning, stacklevel=2)
