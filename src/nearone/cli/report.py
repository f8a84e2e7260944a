"""`nearone report`: say how runs are doing, and draw them on one offline page."""

import argparse
from pathlib import Path

from nearone.record import load_run
from nearone.report import summary, write_html
from nearone.report.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a run's folder; several are overlaid"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="where to write the page (default: report.html in the first run's folder)",
    )


def run(args: argparse.Namespace) -> int:
    runs = [load_run(path) for path in args.runs]
    print(summary(runs))
    page = args.out or args.runs[0] / "report.html"
    try:
        write_html(runs, page)
    except OSError as error:
        raise OSError(f"Cannot write {page}: {error.strerror}. Name a file with --out.") from error
    print(f"\nReport: {printable(str(page))}")
    return 0
