"""Note a workload by the name that a command is given."""

import inspect
import runpy
import sys
from collections.abc import Callable
from dataclasses import replace
from os import PathLike
from pathlib import Path
from unittest.mock import patch

from nearone.workloads import images, synthetic, text
from nearone.workloads.seeding import seeded
from nearone.workloads.workload import Workload

BUILT_IN: dict[str, Callable[..., Workload]] = {
    "quadratic": synthetic.quadratic,
    "reddi": synthetic.reddi,
    "digits-logistic": images.digits_logistic,
    "digits-mlp": images.digits_mlp,
    "fashion-mlp": images.fashion_mlp,
    "fashion-cnn": images.fashion_cnn,
    "transformer": text.transformer,
}


def load_workload(name: str, data: str | PathLike[str] | None = None) -> Workload:
    """A built-in workload, or with "file.py:name" a `Workload` or a function that returns one.

    `data` goes to that function as a `Path`: the folder of Fashion-MNIST, or a text file.
    """
    # A file that makes or splits its data at random must give the same workload every time.
    with seeded(0):
        found = BUILT_IN[name] if name in BUILT_IN else _from_file(name)
        arguments = () if data is None else (Path(data),)
        if callable(found) and _accepts(found, arguments):
            found = found(*arguments)
        elif arguments:
            raise ValueError(f"{name} takes no data path. Leave out --data.")
        elif callable(found):
            raise ValueError(
                f"{name} needs arguments. It may take one, the path that you give with --data."
            )
    if not isinstance(found, Workload):
        raise ValueError(
            f"{name} gives a {type(found).__name__}. It must be a nearone.Workload, or a function "
            "that returns one."
        )
    return replace(found, name=name) if found.name == Workload.name else found


def _from_file(name: str) -> object:
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        raise ValueError(
            f"There is no workload {name!r}. Name your own as file.py:name, or choose from "
            f"{', '.join(BUILT_IN)}."
        )
    path = Path(file).resolve()
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}, which {name} names.")
    if str(path.parent) not in sys.path:  # as for a script, so that it can import its neighbours
        sys.path.insert(0, str(path.parent))
    # It does not become a module, so workers are sent its code and need not have the file.
    with patch.object(sys, "argv", [file]):  # a training script may parse arguments of its own
        names = runpy.run_path(str(path), run_name="nearone_workload")
    if attribute not in names:
        workloads = [key for key, value in names.items() if isinstance(value, Workload)]
        hint = f"It has {', '.join(workloads)}." if workloads else "Define it at the top level."
        raise ValueError(f"{file} defines no {attribute!r}. {hint}")
    return names[attribute]


def _accepts(function: Callable[..., object], arguments: tuple[Path, ...]) -> bool:
    try:
        inspect.signature(function).bind(*arguments)
    except TypeError:
        return False
    return True
