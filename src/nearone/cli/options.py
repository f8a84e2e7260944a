"""The options of every command that runs trials: what to train, and where."""

import argparse
from dataclasses import replace
from pathlib import Path

import torch

from nearone.trials import Runner
from nearone.workloads import BUILT_IN, Workload, load_workload


def add_trial_arguments(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    """With a `default` workload, its name may be left out."""
    parser.add_argument(
        "workload",
        metavar="WORKLOAD",
        nargs="?" if default else None,
        default=default,
        help=f"your own as file.py:name, or one of {', '.join(BUILT_IN)}"
        + (f" (default: {default})" if default else ""),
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


def workload_and_runner(args: argparse.Namespace) -> tuple[Workload, Runner]:
    try:
        return _workload_and_runner(args)
    except ImportError as error:  # a missing extra is the user's to fix, and needs no traceback
        raise ValueError(str(error)) from error


def _workload_and_runner(args: argparse.Namespace) -> tuple[Workload, Runner]:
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
