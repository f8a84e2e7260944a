"""`nearone advise`: the learning rate for a workload, with its probes drawn and lines to paste."""

import argparse
from typing import get_args

from nearone.cli.options import (
    add_trial_arguments,
    check_out,
    locating_errors,
    workload_and_runner,
    writing_out,
)
from nearone.report.advice import summary, write_html
from nearone.report.text import printable
from nearone.trials import OPTIMIZERS, Schedule
from nearone.tuning.rate import advise
from nearone.workloads.workload import check_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_trial_arguments(parser, "advice.html")
    add = parser.add_argument_group("the run to advise on").add_argument
    add("--steps", type=int, default=1000, metavar="N", help="default: %(default)s")
    add("--batch-size", type=int, default=32, metavar="N", help="default: %(default)s")
    add("--optimizer", choices=OPTIMIZERS, default="Adam", help="default: %(default)s")
    add("--betas", type=float, nargs=2, metavar="X", help="default: the optimizer's")
    add("--weight-decay", type=float, metavar="X", help="default: the optimizer's")
    add("--schedule", choices=get_args(Schedule), default="linear", help="default: %(default)s")
    add("--warmup", type=int, default=0, metavar="N", help="steps (default: none)")
    add = parser.add_argument_group("the search and its answer").add_argument
    add("--start", type=float, metavar="LR", help="first rate to try (default: the optimizer's)")
    add("--seed", type=int, default=0, metavar="N", help="default: %(default)s")
    add("--carry-to", type=int, metavar="N", help="also give settings for this batch size")


def run(args: argparse.Namespace) -> int:
    if args.carry_to is not None:
        check_count("--carry-to", args.carry_to)
    check_out(args.out)
    with locating_errors(args.workload):
        workload, runner = workload_and_runner(args)
        advice = advise(
            workload,
            args.steps,
            args.batch_size,
            optimizer=args.optimizer,
            betas=args.betas and tuple(args.betas),
            keywords=None if args.weight_decay is None else {"weight_decay": args.weight_decay},
            schedule=args.schedule,
            warmup=args.warmup,
            start=args.start,
            seed=args.seed,
            runner=runner,
        )
    print(summary(advice))
    if args.carry_to is not None:
        print(f"\n{advice.for_batch_size(args.carry_to)}")
    with writing_out(args.out):
        write_html(advice, workload.name, args.out)
    print(f"\nProbes: {printable(str(args.out))}")
    return 0
