"""The report on a study (docs/study.md)."""

import os
import textwrap

from nearone.report.charts import colour
from nearone.report.page import Card, Table, write_page
from nearone.report.study.sections import study_sections
from nearone.report.study.text import describe, headline, notes
from nearone.report.text import WIDTH, bullet, printable
from nearone.study import Study


def summary(study: Study) -> str:
    """The verdicts as plain text. Lines that need attention start with `!`."""
    head = textwrap.fill(printable(f"{study.workload}: {describe(study)}"), WIDTH)
    tables = [_aligned(section.tables[0]) for section in study_sections(study)]
    bullets = [bullet(str(note), note.alarming) for note in notes(study)]
    return "\n\n".join([head, "\n".join([f"{headline(study)}.", *bullets]), *tables])


def _aligned(table: Table) -> str:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([f"{table.title} ({table.label})", *lines])


def write_html(study: Study, path: str | os.PathLike[str]) -> None:
    """Write the report to the file `path`."""
    name = f"Study of {study.workload}"
    card = Card(name, describe(study), headline(study), notes=notes(study), colour=colour(0))
    write_page("Study of the paper's claims", [card], study_sections(study), path)
