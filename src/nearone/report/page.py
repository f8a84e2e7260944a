"""What every page is made of, and writing it as one HTML file that needs no network."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nearone.record import belongs_to_record
from nearone.report.charts import FAINT, Chart, Label
from nearone.report.text import bullet, printable, wrapped

_LABELS = {
    "exact": "computed from the run itself",
    "thinned": "only some of the run's values",
    "bound": "holds under its stated conditions",
    "estimate": "no guarantee",
}
# An earlier page is recognised by this text near its start.
_SIGNATURE, _HEAD_BYTES = b"nearone</title>", 2**20


@dataclass(frozen=True)
class Note:
    """A sentence for the reader. An alarming one is highlighted."""

    text: str
    alarming: bool = False
    title: str = ""

    def __str__(self) -> str:
        return f"{self.title}. {self.text}" if self.title else self.text


@dataclass(frozen=True)
class Card:
    """The box at the top of a page, with the answer that the reader came for."""

    name: str
    description: str
    headline: str
    lead: str = ""
    notes: Sequence[Note] = ()
    colour: str = FAINT
    tone: str = ""  # a verdict, which colours the headline
    code: str = ""

    def __str__(self) -> str:
        lines = [printable(f"{self.name}: {self.description}")]
        lines += [wrapped(text, "  ", "  ") for text in (f"{self.headline}.", self.lead) if text]
        lines += [bullet(str(note), note.alarming, indent="  ") for note in self.notes]
        return "\n".join(lines)


@dataclass
class Table:
    title: str
    label: Label | None
    header: list[str]
    rows: list[list[str]]
    folded: bool = False


@dataclass
class Section:
    title: str
    introduction: str
    charts: list[Chart]
    tables: list[Table] = field(default_factory=list)
    notes: Sequence[Note] = ()  # shown under the charts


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
    heading: str,
    cards: Sequence[Card],
    sections: Sequence[Section],
    path: str | os.PathLike[str],
    refresh: float | None = None,
) -> None:
    """What has nothing to show is left out. The open page reloads after `refresh` seconds."""
    from plotly.offline import get_plotlyjs  # type: ignore[import-untyped]

    check_destination(path)
    for section in sections:
        section.charts = [chart for chart in section.charts if not chart.is_empty]
        section.tables = [table for table in section.tables if table.rows]
    shown = [section for section in sections if section.charts or section.tables or section.notes]
    parts = {"heading": heading, "cards": cards, "sections": shown, "labels": _LABELS}
    page = render("page.html", **parts, refresh=refresh, plotly=get_plotlyjs())
    _write_atomically(Path(path), page)


def render(template: str, **values: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nearone.report", "assets"),
        autoescape=True,
        finalize=_spell_out,
        undefined=jinja2.StrictUndefined,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    return environment.get_template(template).render(values)


def _write_atomically(path: Path, text: str) -> None:
    """A browser that reloads meanwhile gets the old page or the new one, and never half of one."""
    if path.exists() and not path.is_file():  # a device or a pipe must not be replaced
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    with suppress(FileExistsError):  # if that is a file, the write's error says so more clearly
        path.parent.mkdir(parents=True)
    partial = path.with_name(f".nearone-{os.getpid()}.html")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def _spell_out(value: Any) -> Any:
    """Applied to all that the template prints, but not to what it marks as safe markup."""
    return printable(value) if type(value) is str else value
