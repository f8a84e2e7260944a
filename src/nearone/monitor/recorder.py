"""Open a monitor's record at the right place: new, or after a checkpoint."""

import secrets
import warnings
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from nearone.optim import shards
from nearone.record import RecordWriter, check_writable, holds_run, load_run
from nearone.record.folder import read_run_id


class Recorder:
    """The folder is opened at the first step, since a checkpoint may be loaded before then."""

    def __init__(self, path: str | PathLike[str] | None) -> None:
        self._is_elsewhere = path is not None and not shards.is_first_rank()
        self._path = None if path is None or self._is_elsewhere else Path(path).absolute()
        if self._path:
            check_writable(self._path)
        self.writer: RecordWriter | None = None
        self._run_id: str | None = None if self._is_elsewhere else secrets.token_hex(8)
        self._lineage: str | None = None

    @property
    def writes(self) -> bool:
        return self._path is not None

    def open(self, info: Callable[[], dict[str, Any]], steps: int) -> None:
        if self.writer or not self._path:
            return
        path = self._path
        if self._run_id is None:  # the checkpoint is from a rank that did not see the record
            found = (read_run_id(path), load_run(path).lineage) if holds_run(path) else None
            self._run_id, self._lineage = found or (secrets.token_hex(8), "")
        try:
            if self._lineage is None:
                self.writer = RecordWriter.create(path, info(), self._run_id)
            else:
                self.writer = RecordWriter.resume(path, info(), self._run_id, steps, self._lineage)
        except FileExistsError:
            raise
        except OSError as error:
            message = f"nearone: training goes on without a record, as {path} failed: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=2)
            self._path = None
        else:
            self._lineage = self.writer.lineage

    def close(self) -> None:
        if self.writer:
            self.writer.close()
        self.writer = None

    def place(self) -> list[str | None]:
        """Which run this is and which branch of it, for a checkpoint."""
        return [self._run_id, self._lineage or ""]

    def go_to(self, place: list[str | None]) -> None:
        self.close()
        run_id, self._lineage = place
        self._run_id = None if self._is_elsewhere else run_id
