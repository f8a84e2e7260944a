"""A study's report: a summary for the terminal, and an offline page (docs/study.md)."""

import os
import textwrap

from nearone.report.charts import colour
from nearone.report.page import Card, write_page
from nearone.report.sections import Table
from nearone.report.study_sections import study_sections
from nearone.report.study_text import describe, findings
from nearone.report.terminal import WIDTH
from nearone.report.text import printable
from nearone.study import Study


def summary(study: Study) -> str:
    """The verdicts as plain text. Lines that need attention start with `!`."""
    head = textwrap.fill(printable(f"{study.workload}: {describe(study)}"), WIDTH)
    tables = [_aligned(section.tables[0]) for section in study_sections(study)]
    notes = [
        textwrap.fill(
            finding.text,
            WIDTH,
            initial_indent="! " if finding.alarming else "- ",
            subsequent_indent="  ",
        )
        for finding in findings(study)
    ]
    return "\n\n".join([head, *tables, "\n".join(notes)])


def _aligned(table: Table) -> str:
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([f"{table.title} ({table.label})", *lines])


def write_html(study: Study, path: str | os.PathLike[str]) -> None:
    """Write the report to the file `path`."""
    card = Card(f"Study of {study.workload}", colour(0), describe(study), list(findings(study)))
    write_page("Study of the paper's claims", [card], study_sections(study), path)
