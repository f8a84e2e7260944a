"""The two encodings of a record, both checksummed: JSON lines and fixed-width rows of numbers."""

import json
import zlib
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nearone.record.errors import damaged

_WORD = 8
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_CRC_PREFIX = len("01234567 ")
_ROWS_IN_CACHE = 4096
_PADDING = b" \t\r\n\0"  # what git, an editor or a power cut may leave after a line


def encode_line(value: Any) -> bytes:
    text = json.dumps(value, separators=(",", ":"), default=_plain).encode()
    return _crc_prefix(text) + text + b"\n"


def decode_lines(data: bytes, file: Path) -> list[bytes]:
    """The verified JSON text of each line, left unparsed. A torn last line is dropped."""
    texts, offset = [], 0
    for number, whole in enumerate(data.splitlines(keepends=True), start=1):
        line = whole.rstrip(_PADDING)
        if _is_intact(line):
            texts.append(line[_CRC_PREFIX:])
        elif line and (whole.endswith((b"\r", b"\n")) or not _may_be_torn(line)):
            raise damaged(file, f"line {number} fails its checksum", offset)
        offset += len(whole)
    return texts


def encode_rows(rows: NDArray[np.float64]) -> bytes:
    words = np.empty((len(rows), rows.shape[1] + 1), "<u8")
    words[:, :-1].view("<f8")[...] = rows
    words[:, -1] = _row_checksums(words[:, :-1])
    return words.tobytes()


def decode_rows(data: bytes, start: int, width: int, file: Path) -> NDArray[np.float64]:
    """The verified rows from byte `start` on, one column a row of the result, less a torn tail."""
    row_bytes = (width + 1) * _WORD
    count = (len(data) - start) // row_bytes
    words = np.frombuffer(data, "<u8", count * (width + 1), start).reshape(count, width + 1)
    columns = np.empty((width, count))
    for first in range(0, count, _ROWS_IN_CACHE):
        block = words[first : first + _ROWS_IN_CACHE]
        columns[:, first : first + len(block)] = block[:, :-1].view("<f8").T
        checksums = _row_checksums(block[:, :-1])
        wrong = np.flatnonzero(checksums != block[:, -1])
        if len(wrong):
            row = first + int(wrong[0])
            offset = start + row * row_bytes
            # After a power cut, file systems may show the part never written as zeros.
            written = data[offset + row_bytes - _WORD :].rstrip(b"\0")
            if not int(checksums[wrong[0]]).to_bytes(_WORD, "little").startswith(written):
                raise damaged(file, f"row {row + 1} fails its checksum", offset)
            return columns[:, :row]
    return columns


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError(f"A record holds JSON-like data, not {type(value).__name__}.")


def _crc_prefix(text: bytes) -> bytes:
    return b"%08x " % zlib.crc32(text)


def _is_intact(line: bytes) -> bool:
    return line[:_CRC_PREFIX] == _crc_prefix(line[_CRC_PREFIX:])


def _may_be_torn(tail: bytes) -> bool:
    """A torn line stops short; one that runs on past the end of its JSON is damaged."""
    text = tail[_CRC_PREFIX:].decode("latin-1")
    try:
        return json.JSONDecoder().raw_decode(text)[1] == len(text)
    except ValueError:
        return True


def _row_checksums(words: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Unlike a CRC this vectorises over rows. Any change within one word changes it."""
    folded = words ^ (words >> np.uint64(32))  # or two flipped sign bits would cancel
    checksums: NDArray[np.uint64] = folded @ _odd_weights(words.shape[1]) + _GOLDEN_RATIO
    return checksums


@cache
def _odd_weights(width: int) -> NDArray[np.uint64]:
    return np.arange(1, 2 * width, 2, dtype=np.uint64) * _GOLDEN_RATIO
