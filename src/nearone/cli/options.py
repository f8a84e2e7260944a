"""The options of every command that runs trials: what to train, where, and to what page."""

import argparse
import re
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch

from nearone.report.page import check_destination
from nearone.trials import Runner
from nearone.workloads import BUILT_IN, Workload, load_workload


def add_trial_arguments(
    parser: argparse.ArgumentParser, page: str, default: str | None = None
) -> None:
    """`page` is the report's file name. With a `default` workload, its name may be left out."""
    parser.add_argument(
        "workload",
        metavar="WORKLOAD",
        nargs="?" if default else None,
        default=default,
        help=f"your own as file.py:name, or one of {', '.join(BUILT_IN)}"
        + (f" (default: {default})" if default else ""),
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs", page),
        metavar="FILE",
        help="where to write the page (default: %(default)s)",
    )
    add = parser.add_argument_group("data and machines").add_argument
    add("--data", type=Path, metavar="PATH", help="Fashion-MNIST's folder, or a UTF-8 text file")
    add("--device", help="such as cuda (default: the workload's own)")
    add("--jobs", type=int, metavar="N", help="trials at a time (default: every core; 1 on a GPU)")
    add("--threads", type=int, default=1, metavar="N", help="for each trial (default: 1)")
    add("--scheduler", metavar="ADDRESS", help="run the trials on this Dask cluster")
    add(
        "--cache",
        type=Path,
        default=Path("runs", "trials"),
        metavar="DIR",
        help="keeps finished trials, so that a search resumes (default: %(default)s)",
    )
    add("--quiet", action="store_true", help="show no progress")


def check_out(path: Path) -> None:
    """Check that the page can be written, before any time is spent on trials."""
    with writing_out(path):
        check_destination(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") if path.exists() else tempfile.TemporaryFile(dir=path.parent):
            pass


@contextmanager
def writing_out(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(f"Cannot write {path}: {error.strerror}. Name another --out.") from error


@contextmanager
def locating_errors(workload: str) -> Iterator[None]:
    """A command prints these errors without a traceback, so add the line in the user's file."""
    try:
        yield
    except (ValueError, OSError) as error:
        file = workload.rpartition(":")[0]
        trace = "".join(traceback.format_exception(error))  # a worker's frames come only as text
        lines = re.findall(rf'File "{re.escape(str(Path(file).resolve()))}", line (\d+)', trace)
        if not lines:
            raise
        raise ValueError(f"{file}, line {lines[-1]}: {error}") from error


def workload_and_runner(args: argparse.Namespace) -> tuple[Workload, Runner]:
    try:
        workload = load_workload(args.workload, args.data)
        if args.device:
            workload = replace(workload, device=args.device)
        jobs = args.jobs
        if jobs is None:
            jobs = -1 if torch.device(workload.device).type == "cpu" and args.threads == 1 else 1
        return workload, Runner(
            jobs,
            scheduler=args.scheduler,
            cache=args.cache,
            threads=args.threads,
            progress=not args.quiet,
        )
    except ImportError as error:  # a missing extra is the user's to fix, and needs no traceback
        raise ValueError(str(error)) from error
