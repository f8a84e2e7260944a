"""Reports on recorded runs: a summary for the terminal, and an offline page (docs/report.md)."""

from nearone.report.page import write_html
from nearone.report.terminal import summary

__all__ = ["summary", "write_html"]
