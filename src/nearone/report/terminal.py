"""The summary for the terminal."""

import textwrap
from collections.abc import Sequence

from nearone.record import Run
from nearone.report.findings import describe, findings
from nearone.report.text import labelled, printable

WIDTH = 100


def summary(runs: Run | Sequence[Run]) -> str:
    """How each run is doing, as plain text. Lines that need attention start with `!`."""
    return "\n\n".join(_paragraph(label, run) for label, run in labelled(runs).items())


def _paragraph(label: str, run: Run) -> str:
    lines = [printable(f"{label}: {describe(run)}")]
    for finding in findings(run):
        lines += textwrap.wrap(
            printable(finding.text),
            WIDTH,
            initial_indent="  ! " if finding.alarming else "  - ",
            subsequent_indent="    ",
            break_long_words=False,
            break_on_hyphens=False,
        )
    return "\n".join(lines)
