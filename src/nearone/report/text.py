"""Names and numbers as a report shows them."""

import textwrap
from collections.abc import Sequence

WIDTH = 100


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def bullet(text: str, alarming: bool, indent: str = "") -> str:
    """An item of a list in the terminal. One that needs attention starts with `!`."""
    return wrapped(text, indent + ("! " if alarming else "- "), indent + "  ")


def wrapped(text: str, first_indent: str, indent: str) -> str:
    return textwrap.fill(
        printable(text),
        WIDTH,
        initial_indent=first_indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 999 <= abs(value) < 1e5 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def step_range(first: int, last: int) -> str:
    return f"step {last:,}" if first == last else f"steps {first:,} to {last:,}"


def listed(names: Sequence[str], most: int = 3) -> str:
    more = len(names) - most
    return ", ".join(names[:most]) + (f" and {more:,} more" if more > 0 else "")
