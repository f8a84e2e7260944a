"""Appending to files without ever letting a failing disk stop the training."""

import os
import warnings
from collections import Counter, deque
from contextlib import suppress
from pathlib import Path

from nearone.record.segment import HEADER

BACKLOG_LIMIT = 16 * 2**20
_ENTRY_OVERHEAD = 128  # what Python spends on a queued entry besides its data
_OPEN_FLAGS = os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0)


class Appender:
    """Hands data to the OS in order. What the OS refuses waits in a bounded backlog."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._header = (folder / HEADER).read_bytes()
        self._descriptors: dict[str, int] = {}
        self._sizes: Counter[str] = Counter()
        self._backlog: deque[tuple[str, bytes]] = deque()
        self._backlog_bytes = 0
        self._warned = False

    def append(self, name: str, data: bytes, *, droppable: bool = True) -> None:
        """Data that later data cannot be read without (a list of names) is not `droppable`."""
        if self._backlog_bytes >= BACKLOG_LIMIT:
            self._drain()
        if self._backlog_bytes < BACKLOG_LIMIT or not droppable:
            self._backlog.append((name, data))
            self._backlog_bytes += len(data) + _ENTRY_OVERHEAD
            self._drain()

    def has_lost_its_folder(self) -> bool:
        """Whether that was deleted, moved or replaced. Open files would go on taking data."""
        try:
            return (self._folder / HEADER).read_bytes() != self._header
        except OSError as error:  # any other failure may pass
            return isinstance(error, FileNotFoundError)

    def close(self) -> None:
        self._drain()
        while self._descriptors:
            try:
                os.close(self._descriptors.popitem()[1])
            except OSError as error:  # network file systems report failed writes this late
                self._warn_once(error)

    def _drain(self) -> None:
        while self._backlog:
            name, data = self._backlog[0]
            try:
                self._write(name, data)
            except OSError as error:
                # A stale handle never recovers, so the next try opens the file afresh.
                with suppress(KeyError, OSError):
                    os.close(self._descriptors.pop(name))
                self._warn_once(error)
                return
            self._backlog.popleft()
            self._backlog_bytes -= len(data) + _ENTRY_OVERHEAD
            self._sizes[name] += len(data)

    def _write(self, name: str, data: bytes) -> None:
        if name not in self._descriptors:
            if self.has_lost_its_folder():  # the path may be another run's by now
                raise FileNotFoundError("it was deleted or moved")
            self._descriptors[name] = os.open(self._folder / name, _OPEN_FLAGS, 0o666)
        descriptor = self._descriptors[name]
        # A failed try leaves a torn tail, which the next one covers with the same bytes.
        os.lseek(descriptor, self._sizes[name], os.SEEK_SET)
        while data:
            data = data[os.write(descriptor, data) :]

    def _warn_once(self, error: OSError) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"Cannot write the record in {self._folder.parent}: {error}. Training goes on, "
                f"and so will the record once writing works again; up to {BACKLOG_LIMIT >> 20} MB "
                "waits in memory, and the rest is lost.",
                RuntimeWarning,
                stacklevel=2,
            )
