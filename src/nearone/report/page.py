"""A report as one HTML file that needs no network."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from nearone.record import Run, belongs_to_record
from nearone.report.charts import colour
from nearone.report.findings import Finding, describe, findings
from nearone.report.run_sections import run_sections
from nearone.report.sections import Section
from nearone.report.text import labelled, printable

# Plotly's own code takes 5 MB of the page, and a point about 25 bytes.
_POINTS_A_PAGE = 120_000
_MOST_POINTS_A_LINE, _FEWEST_POINTS_A_LINE = 2000, 16
_SIGNATURE, _HEAD_BYTES = b"nearone</title>", 2**20


class Card(NamedTuple):
    """The few sentences at the top of a page."""

    label: str
    colour: str
    description: str
    findings: Sequence[Finding]


def write_html(runs: Run | Sequence[Run], path: str | os.PathLike[str]) -> None:
    """Write the report on one run, or on several overlaid, to the file `path`."""
    named = labelled(runs)
    cards = [
        Card(label, colour(index), describe(run), list(findings(run)))
        for index, (label, run) in enumerate(named.items())
    ]
    write_page("Training report", cards, run_sections(named), path)


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raise if a page at `path` would replace anything but an earlier page."""
    if belongs_to_record(path):
        raise ValueError(f"{path} is part of a run's record. Write the report somewhere else.")
    if Path(path).is_file():
        with Path(path).open("rb") as file:
            start = file.read(_HEAD_BYTES)
        if start and _SIGNATURE not in start:
            raise ValueError(
                f"{path} exists, and is not one of nearone's reports. Delete it, or write the "
                "report somewhere else."
            )


def write_page(
    heading: str, cards: Sequence[Card], shown: Sequence[Section], path: str | os.PathLike[str]
) -> None:
    import jinja2
    from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

    check_destination(path)
    charts = [chart for section in shown for chart in section.charts]
    share = _POINTS_A_PAGE // max(sum(chart.weight for chart in charts), 1)
    points = min(max(share, _FEWEST_POINTS_A_LINE), _MOST_POINTS_A_LINE)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nearone.report", "assets"),
        autoescape=True,
        finalize=_spell_out,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    page = environment.get_template("page.html").render(
        heading=heading, cards=cards, sections=shown, points=points, plotly=get_plotlyjs()
    )
    with suppress(FileExistsError):  # if that is a file, the write's error says so more clearly
        Path(path).parent.mkdir(parents=True)
    Path(path).write_text(page, encoding="utf-8")


def _spell_out(value: Any) -> Any:
    """Applied to all that the template prints, but not to what it marks as safe markup."""
    return printable(value) if type(value) is str else value
