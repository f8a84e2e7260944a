"""A segment: the files of one writer. Each resumption starts another, so none is ever reopened."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearone.record.encoding import decode_lines, decode_rows, encode_line
from nearone.record.errors import RecordError, damaged
from nearone.record.folder import PARTIAL_SEGMENT, SEGMENTS, numbered, write_durably

HEADER = "header.txt"
STEPS = "steps-*.bin"
PREVIEWS = "preview-*.bin"
LOGS = "logs.bin"
LOG_NAMES = "log-names.txt"
WINDOWS = "windows.txt"
EVENTS = "events.txt"

Columns = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Header:
    """Who wrote a segment, continuing the writer `parent` from its step `after_step`."""

    run_id: str
    lineage: str
    parent: str | None
    after_step: int
    info: dict[str, Any]


@dataclass(frozen=True)
class Segment:
    """A segment's verified contents. Windows and events are still JSON text."""

    header: Header
    tables: list[Columns]
    log_names: list[str]
    logs: NDArray[np.float64]  # three rows: index into log_names, step, value
    windows: list[bytes]
    events: list[bytes]


def start_segment(run_folder: Path, header: Header) -> Path:
    number = len(numbered(run_folder, SEGMENTS)) + 1
    partial = run_folder / PARTIAL_SEGMENT
    partial.mkdir(exist_ok=True)
    write_durably(partial / HEADER, encode_line(asdict(header)))
    for name in (LOGS, LOG_NAMES, WINDOWS, EVENTS):
        (partial / name).touch()
    return partial.rename(run_folder / SEGMENTS.replace("*", str(number)))


def read_segment(folder: Path) -> Segment:
    header = _read_header(folder / HEADER)
    windows = _read_lines(folder / WINDOWS)  # first, as a live writer adds a window after its steps
    files = [*numbered(folder, STEPS), *numbered(folder, PREVIEWS)]
    tables = [table for table in map(_read_table, files) if table]
    log_names = [json.loads(text) for text in _read_lines(folder / LOG_NAMES)]
    logs = decode_rows(_read(folder / LOGS), 0, 3, folder / LOGS)
    logs = logs[:, logs[0] < len(log_names)]  # a live writer may have added a name meanwhile
    return Segment(header, tables, log_names, logs, windows, _read_lines(folder / EVENTS))


def _read_header(file: Path) -> Header:
    data = _read(file)
    with suppress(RecordError, IndexError):  # no part of a header is worth cutting the file for
        return Header(**json.loads(decode_lines(data, file)[0]))
    raise damaged(file, "it is cut short, or fails its checksum")


def _read_table(file: Path) -> Columns:
    data = _read(file)
    start = data.find(b"\n") + 1 or len(data)
    first_line = decode_lines(data[:start], file)
    if not first_line:
        return {}
    names = json.loads(first_line[0])
    return dict(zip(names, decode_rows(data, start, len(names), file), strict=True))


def _read_lines(file: Path) -> list[bytes]:
    return decode_lines(_read(file), file)


def _read(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        raise damaged(file, "it is missing") from None
