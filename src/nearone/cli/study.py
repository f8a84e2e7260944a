"""`nearone study`: put the paper's claims to the test on a workload."""

import argparse

from nearone.cli.options import (
    add_trial_arguments,
    check_out,
    locating_errors,
    workload_and_runner,
    writing_out,
)
from nearone.report.study import summary, write_html
from nearone.report.text import printable
from nearone.study import Design, run_study

_SIZES = {
    "steps": "in a run",
    "batch_size": "samples in a batch",
    "seeds": "runs behind each interval",
    "tuning_seeds": "runs at each rate of a search",
    "full_gradients": "about how many steps of a run take the full gradient",
    "samples": "the most in a loss or a full gradient",
    "start_seed": "chooses the initial weights",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trial_arguments(parser, "study.html", default="digits-mlp")
    group = parser.add_argument_group("the size of the study")
    for name, meaning in _SIZES.items():
        group.add_argument(
            f"--{name.replace('_', '-')}",
            type=int,
            default=getattr(Design, name),
            metavar="N",
            help=f"{meaning} (default: %(default)s)",
        )


def run(args: argparse.Namespace) -> int:
    design = Design(**{name: getattr(args, name) for name in _SIZES})
    check_out(args.out)
    with locating_errors(args.workload):
        workload, runner = workload_and_runner(args)
        study = run_study(workload, design, runner)
    print(summary(study))
    with writing_out(args.out):
        write_html(study, args.out)
    print(f"\nReport: {printable(str(args.out))}")
    return 0
