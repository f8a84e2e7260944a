"""Keeping finished trials, under keys that change with all that their outcome depends on."""

import pickle
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import metadata
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from nearone.trials.hashing import content_hash
from nearone.trials.pickling import dumps
from nearone.workloads.batches import columns, samples
from nearone.workloads.seeding import seeded
from nearone.workloads.workload import Workload

_SAMPLES_READ = 1024


def fingerprint(workload: Workload) -> str:
    """A hash of the workload's code and data, and of the model that it builds."""
    data = [part for part in (workload.dataset, workload.validation) if part is not None]
    with seeded(0, workload.device):
        model = workload.build()  # its weights may come from a file
        read = [_sample_hashes(part) for part in data]
    code = content_hash(workload.model, model, workload.loss, workload.collate)
    versions = metadata.version("nearone"), str(torch.__version__)
    settings = str(workload.device), workload.eval_batch_size
    return content_hash(code, content_hash(data, files=True), read, versions, settings)


def _sample_hashes(data: Any) -> list[str]:
    """Hashes of evenly spaced samples, for a data set that may load them on demand."""
    whole = data
    while type(whole) is Subset:
        whole = whole.dataset
    if columns(whole):
        return []
    indices = np.linspace(0, len(data) - 1, min(len(data), _SAMPLES_READ), dtype=int).tolist()
    return [content_hash(samples(data, [index])) for index in indices]


class Cache:
    """Outcomes by key: pickles in a folder, or without one in memory."""

    def __init__(self, folder: str | PathLike[str] | None) -> None:
        self._folder = None if folder is None else Path(folder)
        self._memory: dict[str, bytes] = {}

    def prepare(self) -> None:
        """Check that the folder can be written, before any time is spent on a trial."""
        if self._folder:
            with self._writing():
                self._folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=self._folder).close()

    def load(self, keys: list[str]) -> dict[str, Any]:
        """The cached outcomes among `keys`."""
        found = {}
        for key in keys:
            try:
                content = self._path(key).read_bytes() if self._folder else self._memory[key]
                if content[-8:] == _checksum(content[:-8]):
                    found[key] = pickle.loads(content)
            except Exception:  # missing, damaged or of a class that is gone: it runs again
                continue
        return found

    def save(self, key: str, outcome: object) -> None:
        content = dumps(outcome, "outcome")
        content += _checksum(content)
        if not self._folder:
            self._memory[key] = content
            return
        self.prepare()  # the folder may have been deleted since the search began
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        with self._writing():
            try:  # renamed when whole, as other searches may share the folder
                partial.write_bytes(content)
                partial.replace(self._path(key))
            finally:
                partial.unlink(missing_ok=True)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"Cannot keep trials in {self._folder}: {error.strerror}. Name another folder as "
                "the cache."
            ) from error

    def _path(self, key: str) -> Path:
        return Path(self._folder or "", f"{key[:40]}.pickle")


def _checksum(content: bytes) -> bytes:
    """Appended to a pickle, where `loads` ignores it. A damaged number would still unpickle."""
    return b"%08x" % zlib.crc32(content)
