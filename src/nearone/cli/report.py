"""`nearone report`: say how runs are doing, and draw them on one offline page."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nearone.record import load_run
from nearone.report import summary, write_html
from nearone.report.page import check_destination
from nearone.report.text import printable
from nearone.report.watch import watch

_DAY = 86_400


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN", help="a run's folder; several are compared"
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="FILE",
        help="where to write the page (default: report.html in the first run's folder)",
    )
    parser.add_argument(
        "--watch", action="store_true", help="keep the page current while runs train, until Ctrl-C"
    )
    parser.add_argument(
        "--every",
        type=float,
        default=10,
        metavar="SECONDS",
        help="how often --watch looks for new steps (default: %(default)s)",
    )


def run(args: argparse.Namespace) -> int:
    page = args.out or args.runs[0] / "report.html"
    if not 0 < args.every <= _DAY:
        raise ValueError(f"--every must be above 0 and at most {_DAY} seconds, got {args.every:g}.")
    if args.watch:
        check_destination(page)
        print(f"Keeping {printable(str(page))} current. Ctrl-C stops.", flush=True)
        with _writing(page):
            watch(args.runs, page, args.every, lambda text: print(f"\n{text}", flush=True))
        return 0
    runs = [load_run(path) for path in args.runs]
    print(summary(runs))
    with _writing(page):
        write_html(runs, page)
    print(f"\nReport: {printable(str(page))}")
    return 0


@contextmanager
def _writing(page: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"Cannot write {page}: {error.strerror}. Name a file with --out.") from error
