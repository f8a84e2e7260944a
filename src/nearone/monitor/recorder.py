"""Open a monitor's record at the right place: new, or after a checkpoint."""

import os
import secrets
import warnings
import weakref
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from nearone.engine.sharding import is_first_rank
from nearone.record import RecordError, RecordWriter, check_writable, holds_run, load_run
from nearone.record.folder import read_run_id

_open: "weakref.WeakSet[Recorder]" = weakref.WeakSet()
_inherited: list[RecordWriter | None] = []
"""In a forked child, its parent's writers. They are kept, since collecting one would close it."""


def _disown_records() -> None:
    for recorder in _open:
        _inherited.append(recorder.writer)
        recorder.writer, recorder._path, recorder.is_inherited = None, None, True
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_records)


class Recorder:
    """The folder is opened at the first step, since a checkpoint may be loaded before then."""

    def __init__(self, path: str | PathLike[str] | None) -> None:
        self._is_elsewhere = path is not None and not is_first_rank()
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
    def writes(self) -> bool:
        return self._path is not None

    def open(self, info: Callable[[], dict[str, Any]], steps: int) -> None:
        if self.writer or self._is_stalled or not self._path:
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

    def recover(self, steps: int) -> None:
        """If the folder is gone, or could not be opened before, record the steps after `steps`."""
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
        if not self._is_stalled:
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
