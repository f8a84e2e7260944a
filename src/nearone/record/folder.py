"""The folder of a run: its manifest, its list of segments, and who may write there."""

import json
import os
import re
import sqlite3
import tempfile
import warnings
from fnmatch import fnmatch
from pathlib import Path

from nearone.record.errors import RecordError, damaged

FORMAT = 1
MANIFEST = "run.json"
LOCK = "writer.lock"
SEGMENTS = "segment-*"
# Built under these names and then renamed, so that no reader sees half of one.
PARTIAL_MANIFEST = "run.partial"
PARTIAL_SEGMENT = "segment.partial"

StrPath = str | os.PathLike[str]


def holds_run(path: StrPath) -> bool:
    """Whether `path` is the folder of a run, readable or not."""
    folder = Path(path)
    # Other tools write a run.json too; ours never comes without one of its companions.
    return (folder / MANIFEST).is_file() and any(
        (folder / companion).exists() for companion in (LOCK, SEGMENTS.replace("*", "1"))
    )


def check_writable(path: StrPath) -> None:
    """Raise, leaving nothing behind, unless `path` can become or continue a run."""
    folder = Path(path).absolute()
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    if not nearest.is_dir():
        raise NotADirectoryError(f"{nearest} is not a folder. Record the run somewhere else.")
    if holds_run(folder):
        read_run_id(folder)
    elif nearest == folder and set(os.listdir(folder)) - {LOCK, PARTIAL_MANIFEST}:
        raise FileExistsError(f"{folder} holds files but no run. Give a new or empty folder.")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise type(error)(
            f"Cannot write in {nearest}: {error.strerror}. Record the run somewhere else."
        ) from error


def lock(folder: Path) -> sqlite3.Connection:
    """Keep other writers out until the result is closed or this process dies.

    SQLite has the standard library's only portable file lock. Forked data-loader workers do not
    inherit it, so ones that outlive a killed trainer cannot block its restart.
    """
    connection = sqlite3.connect(folder / LOCK, timeout=0, check_same_thread=False)
    try:
        connection.executescript("PRAGMA journal_mode=OFF; BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            connection.close()
            raise FileExistsError(
                f"{folder} is being written by another monitor. "
                "Close that one, or give each monitor a folder of its own."
            ) from None
        # Some cluster file systems have no locks. Writers still never share a file.
        warnings.warn(f"Cannot lock {folder} ({error}): let one monitor write there.", stacklevel=2)
    return connection


def write_manifest(folder: Path, run_id: str) -> None:
    write_durably(
        folder / PARTIAL_MANIFEST, json.dumps({"format": FORMAT, "run_id": run_id}).encode()
    )
    (folder / PARTIAL_MANIFEST).replace(folder / MANIFEST)


def read_run_id(folder: Path) -> str:
    """The identity of the run in `folder`, having checked that its format is ours."""
    file = folder / MANIFEST
    try:
        manifest = json.loads(file.read_bytes())
    except ValueError as error:
        raise damaged(file, "it is not JSON") from error
    match manifest:
        case {"format": int(version)} if version > FORMAT:
            raise RecordError(
                f"{file} is of format {version}, and this nearone reads format {FORMAT}. "
                "Upgrade nearone to open it."
            )
        case {"format": version, "run_id": str(run_id)} if version == FORMAT:
            return run_id
    raise damaged(file, "it lacks a format or a run_id")


def numbered(folder: Path, pattern: str) -> list[Path]:
    """The entries that `pattern` names with 1, 2, ... in place of its `*`, none missing."""
    name = re.compile(re.escape(pattern).replace(r"\*", "[0-9]+"))
    count = sum(1 for entry in os.listdir(folder) if name.fullmatch(entry))
    entries = [folder / pattern.replace("*", str(number + 1)) for number in range(count)]
    for entry in entries:
        if not entry.exists():
            raise damaged(entry, "it is missing")
    return entries


def write_durably(file: Path, data: bytes) -> None:
    """For the small files without which nothing opens, so that they survive a power cut."""
    with file.open("wb") as stream:
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


def belongs_to_record(path: StrPath) -> bool:
    """Whether writing to `path` could harm some run's own files, present or to come."""
    place = Path(path).resolve()
    own_names = (MANIFEST, LOCK, PARTIAL_MANIFEST, PARTIAL_SEGMENT, SEGMENTS.replace("*", "[0-9]*"))
    return any(
        holds_run(entry.parent) and any(fnmatch(entry.name.lower(), name) for name in own_names)
        for entry in (place, *place.parents)
    )
