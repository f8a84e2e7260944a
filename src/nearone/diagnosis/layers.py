"""Tensors that get no gradient, and layers that outgrow the rest."""

from typing import Any

import numpy as np

from nearone.diagnosis.history import History
from nearone.diagnosis.results import Action, Figure, Finding, listed
from nearone.diagnosis.series import Floats

_FEWEST_STEPS = 50
_WIDE_SPREAD = 20


def without_gradient(history: History) -> tuple[tuple[str, ...], bool]:
    """The tensors whose gradient was zero or absent lately, and whether they are most of them.

    A tiny gradient does not count: a bias before a normalisation has one by design.
    """
    # A window without any norm is one whose sums are unknown, as at a sharded run's failure.
    windows = [w for w in history.run.windows[-2:] if w.get("layers")]
    windows = [w for w in windows if not np.isnan(_column(w, "gradient_norm")).all()]
    if windows and _length(windows[-1]) >= _FEWEST_STEPS:
        windows = windows[-1:]
    if sum(map(_length, windows)) < _FEWEST_STEPS:
        return (), False
    names = windows[-1]["layers"]["name"]
    dead = set(names)
    for window in windows:
        norms, weights = _column(window, "gradient_norm"), _column(window, "weight_norm")
        # One that was stepped before and has no gradient now has been frozen on purpose.
        is_dead = (norms == 0) | (np.isnan(norms) & np.isnan(weights))
        dead &= set(np.array(window["layers"]["name"])[is_dead])
    return tuple(name for name in names if name in dead), len(dead) > len(names) / 2


def dead_layer(dead: tuple[str, ...]) -> Finding | None:
    if not dead:
        return None
    text = f"No gradient reaches {listed(dead)}: it was zero or absent at every recent step."
    advice = f"Check that the loss depends on {listed(dead)}, or freeze what is unused."
    return Finding("dead layer", None, dead, text, remedy=Action("check", advice, tensors=dead))


def runaway_layer(history: History) -> Finding | None:
    """A layer whose weights have grown to dwarf all others.

    A wide layer dwarfs narrow ones by its size alone, so there must be a second sign: groups with
    very different rates, or growth that goes on.
    """
    windows = [w for w in history.run.windows if w.get("layers")]
    windows = [w for w in windows if w["step"] <= history.last_step]
    if windows:  # weight decay may have shrunk it since
        largest = [np.fmax.reduce(_column(w, "weight_norm"), initial=0) for w in windows]
        windows = windows[: int(np.argmax(largest)) + 1]
    if not windows or len(names := windows[-1]["layers"]["name"]) < 2:
        return None
    weights = np.nan_to_num(_column(windows[-1], "weight_norm"))
    top = int(weights.argmax())
    is_other = np.array([_module(name) != _module(names[top]) for name in names])
    rest = weights[is_other].max(initial=0)
    if not 0 < 3 * rest < weights[top]:
        return None
    windows = [w for w in windows if w["layers"]["name"] == names]
    spread = _spread_of_rates(history)
    moved = np.nan_to_num(sum(_column(window, "moved") for window in windows))
    if spread >= _WIDE_SPREAD and moved[top] > max(weights[top] / 2, 4 * moved[is_other].max()):
        sign, factor = f"The groups' rates differ {spread:.0f}-fold.", max(1 / spread, 0.01)
    else:
        growth = np.nan_to_num(weights / _column(windows[0], "weight_norm"), nan=1, posinf=1)
        if growth[top] < 10 * max(np.median(growth[is_other]), 1):
            return None
        sign, factor = (
            f"It had grown {growth[top]:.0f}-fold since step {windows[0]['step']:,}.",
            0.1,
        )
    name = names[top]
    text = (
        f"At step {windows[-1]['step']:,} {name} had a norm of {weights[top]:.3g}, and no other "
        f"layer exceeded {rest:.3g}. {sign}"
    )
    figures = (
        Figure(f"The norm of {name}", float(weights[top]), exact=True),
        Figure("The largest norm in another layer", float(rest), exact=True),
    )
    return Finding("runaway layer", None, (name,), text, "warning", figures, _slow(name, factor))


def layer_with_high_rate(history: History) -> Finding | None:
    """For a run whose rate is too high: one layer that alone has such a rate.

    Its weights need not end up large, since it may have killed its own units.
    """
    window = next((w for w in history.run.windows if w.get("layers")), None)
    if not window or (spread := _spread_of_rates(history)) < _WIDE_SPREAD:
        return None
    names, updates = window["layers"]["name"], np.nan_to_num(_column(window, "update_norm"))
    name = names[int(updates.argmax())]
    rest = updates[[_module(other) != _module(name) for other in names]].max(initial=0)
    if not 0 < 10 * rest < updates.max():
        return None
    text = (
        f"The rate is too high for {name}: up to step {window['step']:,} its updates were "
        f"{updates.max() / rest:.0f} times any other layer's. The groups' rates differ "
        f"{spread:.0f}-fold."
    )
    return Finding("runaway layer", None, (name,), text, remedy=_slow(name, max(1 / spread, 0.01)))


def _slow(name: str, factor: float) -> Action:
    advice = f"Start again with the rate of {name} at about 1/{1 / factor:.0f} of what it is."
    return Action("lower rate", advice, factor, step=0, tensors=(name,))


def _spread_of_rates(history: History) -> float:
    peaks = [rate.values.max() for rate in history.group_rates if rate.values.any()]
    return float(max(peaks) / min(peaks)) if peaks else 1.0


def _length(window: dict[str, Any]) -> int:
    return int(window["step"] - window["first_step"] + 1)


def _column(window: dict[str, Any], key: str) -> Floats:
    layers = window["layers"]
    return np.array(layers.get(key) or [None] * len(layers["name"]), np.float64)


def _module(name: str) -> str:
    return name.rpartition(".")[0] or name
