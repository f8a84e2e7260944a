"""What any page is made of, below its cards."""

from dataclasses import dataclass, field

from nearone.report.charts import Chart, Label


@dataclass
class Table:
    title: str
    label: Label
    header: list[str]
    rows: list[list[str]]
    folded: bool = False


@dataclass
class Section:
    title: str
    introduction: str
    charts: list[Chart]
    tables: list[Table] = field(default_factory=list)
