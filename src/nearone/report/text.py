"""Names and numbers as a report shows them."""

from collections.abc import Sequence
from pathlib import Path

from nearone.record import Run

_NAMES_LISTED = 3


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot steer a terminal."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if 999 <= abs(value) < 1e5 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def step_range(first: int, last: int) -> str:
    return f"step {last:,}" if first == last else f"steps {first:,} to {last:,}"


def listed(names: Sequence[str]) -> str:
    more = len(names) - _NAMES_LISTED
    return ", ".join(names[:_NAMES_LISTED]) + (f" and {more:,} more" if more > 0 else "")


def labelled(runs: Run | Sequence[Run]) -> dict[str, Run]:
    """Each run under its folder's name, with as many parents as tell it from the others."""
    runs = [runs] if isinstance(runs, Run) else runs
    if not runs:
        raise ValueError("A report needs at least one run.")
    labels: dict[str, Run] = {}
    for position, run in enumerate(runs, start=1):
        others = [other.path.parts for other in runs if other.path != run.path]
        depth = 1
        while any(parts[-depth:] == run.path.parts[-depth:] for parts in others):
            depth += 1
        label = Path(*run.path.parts[-depth:]).as_posix()
        while label in labels:
            label += f" ({position})"
        labels[label] = run
    return labels
