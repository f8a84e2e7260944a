"""What a record that cannot be used raises."""

from pathlib import Path


class RecordError(ValueError):
    """The record is damaged, of a newer format, or another run's."""


def damaged(file: Path, cause: str, intact_bytes: int | None = None) -> RecordError:
    """The error for a damaged file, whose first `intact_bytes` are a valid record if given."""
    way_out = "Restore it from a copy, or record into a new folder"
    if intact_bytes is not None:
        way_out = (
            f"Restore it from a copy, or cut it to its first {intact_bytes} bytes "
            "to read what precedes the damage"
        )
    return RecordError(f"{file} is damaged: {cause}. {way_out}.")
