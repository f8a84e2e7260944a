"""A study's report: a summary for the terminal, and an offline page (docs/study.md)."""

import os
import textwrap
from pathlib import Path

from nearone.report.charts import colour
from nearone.report.page import _MOST_POINTS_A_LINE, _spell_out
from nearone.report.sections import Table
from nearone.report.study_sections import study_sections
from nearone.report.study_text import describe, findings
from nearone.report.terminal import _WIDTH
from nearone.report.text import printable
from nearone.study import Study


def summary(study: Study) -> str:
    """The verdicts as plain text. Lines that need attention start with `!`."""
    head = textwrap.fill(printable(f"{study.workload}: {describe(study)}"), _WIDTH)
    tables = [_aligned(section.tables[0]) for section in study_sections(study)]
    notes = [
        textwrap.fill(
            finding.text,
            _WIDTH,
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
    import jinja2
    from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

    loader = jinja2.PackageLoader("nearone.report", "assets")
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_spell_out)
    card = {"label": f"Study of {study.workload}", "colour": colour(0)}
    page = environment.get_template("page.html").render(
        runs=[card | {"description": describe(study), "findings": findings(study)}],
        sections=study_sections(study),
        points=_MOST_POINTS_A_LINE,
        plotly=get_plotlyjs(),
    )
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(page, encoding="utf-8")
