"""The run record: an append-only folder that can be read while it is written (docs/record.md)."""

from nearone.record.errors import RecordError
from nearone.record.folder import belongs_to_record, check_writable, holds_run
from nearone.record.run import Run, load_run
from nearone.record.writer import RecordWriter

__all__ = [
    "RecordError",
    "RecordWriter",
    "Run",
    "belongs_to_record",
    "check_writable",
    "holds_run",
    "load_run",
]
