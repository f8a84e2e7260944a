"""Summaries for the terminal, and offline pages.

`run`, `advice` and `study` each have a `summary` and a `write_html`. Those of `run`, on recorded
runs, are also here (docs/report.md).
"""

from nearone.report.run import summary, write_html

__all__ = ["summary", "write_html"]
