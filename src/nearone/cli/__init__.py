"""The `nearone` command."""

import argparse
import io
import sys
from collections.abc import Sequence
from importlib import import_module, metadata

from nearone.report.text import printable

COMMANDS = {
    "demo": "train a small transformer, beside torch's AdamW",
    "report": "summarise recorded runs, and draw them in one HTML file",
    "advise": "find the learning rate for a workload, from short probes",
    "study": "put the paper's claims to the test on a workload",
    "bound": "evaluate a bound of the paper",
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a pipe may be unable to encode β or a name
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _parse(list(sys.argv[1:] if argv is None else argv))
        return int(arguments.run(arguments))
    except (ValueError, OSError) as error:
        print("nearone:", "\n".join(map(printable, str(error).split("\n"))), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("nearone: interrupted", file=sys.stderr)
        return 130


def _parse(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="nearone", description="A better Adam for PyTorch.")
    parser.add_argument("--version", action="version", version=metadata.version("nearone"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose in COMMANDS.items():
        command = commands.add_parser(name, help=purpose, description=purpose)
        if words[:1] == [name]:  # import only this command, as torch takes seconds
            module = import_module(f"nearone.cli.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    return parser.parse_args(words)
