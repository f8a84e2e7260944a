"""The settings in which runs differ."""

from typing import Any

import numpy as np

from nearone.record import Run
from nearone.report.page import Table
from nearone.report.run.overlay import Runs
from nearone.report.text import listed

_OF_THE_RUN = ("optimizer", "weights", "nearone", "torch")


def differing_settings(runs: Runs) -> Table:
    settings = [_settings(run) for run in runs.values()]
    names = dict.fromkeys(name for each in settings for name in each)
    rows = [[name, *(each.get(name, "-") for each in settings)] for name in names]
    differing = [row for row in rows if len(set(row[1:])) > 1]
    return Table("Settings that differ", "exact", ["Setting", *runs], differing)


def _settings(run: Run) -> dict[str, str]:
    settings = {name: _spelt(run.info[name]) for name in _OF_THE_RUN if name in run.info}
    groups = run.info.get("groups", [])
    for name in dict.fromkeys(name for group in groups for name in group):
        settings[name] = _by_group([group.get(name) for group in groups])
    columns = (run.steps[n] for n in run.steps if n.startswith("lr/") and n not in run.logged)
    if rates := [column for column in columns if np.isfinite(column).any()]:
        settings.pop("lr", None)  # that of the first step, which a warm-up makes meaningless
        steps = run.steps["step"]
        settings["peak rate"] = _by_group([np.nanmax(rate) for rate in rates])
        settings["peak rate reached at step"] = _spelt(int(steps[np.nanargmax(rates[0])]))
        finite = rates[0][np.isfinite(rates[0])]
        settings["last rate over peak"] = f"{finite[-1] / (finite.max() or 1):.3g}"
        settings["steps"] = _spelt(int(steps[-1]))
    return settings


def _by_group(values: list[Any]) -> str:
    texts = list(map(_spelt, values))
    return texts[0] if len(set(texts)) == 1 else f"by group: {listed(texts, most=8)}"


def _spelt(value: Any) -> str:
    """None reads as an absent setting does, and 1.0 as 1, so that neither is a difference."""
    if isinstance(value, list):
        return f"({', '.join(map(_spelt, value))})"
    if isinstance(value, int | float) and not isinstance(value, bool):
        return f"{value:,.12g}"
    return "-" if value is None else str(value)
