"""Say how to install an optional library that is missing."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"nearone.integrations.{extra} needs the {extra} extra ({error}). "
            f'In your clone of nearone, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
