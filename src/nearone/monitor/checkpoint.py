"""The schema of a monitor's checkpoint. Users' files hold these names, so none may change.

A checkpoint has three keys. "vectors" has the buffers as "position/name". The other two are JSON
texts: "about" has the fields of `About`, and "course" those of `_STATE`.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from nearone import theory
from nearone.monitor.bounds.conditions import Conditions
from nearone.monitor.bounds.running_sums import RunningSums
from nearone.monitor.state import MonitorState, NonFinite
from nearone.monitor.windows import OpenWindow

FORMAT = 2


class About(NamedTuple):
    record: list[str | None]
    """The run's id and the lineage of its writer."""
    stepped: list[int]
    unmoved: list[int]


class _Schema(NamedTuple):
    build: Callable[..., Any]
    fields: Mapping[str, "str | tuple[str, _Schema]"]
    """For each stored name, the attribute that it holds, with the schema of a nested object."""


def _same(names: str) -> dict[str, Any]:
    """For the fields whose attributes still have their stored names."""
    return {name: name for name in names.split()}


_ABOUT = _Schema(About, {"record": "record", "tracked": "stepped", "unweighted": "unmoved"})
_WINDOW = _Schema(
    OpenWindow,
    _same(
        "first_step gradient_from_start gradient_norms momentum_total clip_scales rates layer_sums"
    ),
)
_MOVING_STEPS = _Schema(
    theory.Window,
    _same("steps unweighted_steps overshooting_steps beta1_min beta1_max beta1_last w_max_last V")
    | _same("inverse_w_sum decay_sum t1_sum t2_sum t3_sum t4_sum t5_sum"),
)
_SUMS = _Schema(
    RunningSums,
    {
        **_same("steps momentum gradient slack step_term head_momentum head_gradient"),
        **_same("B M v_min idle_steps"),
        "moving": ("moving", _MOVING_STEPS),
    },
)
_CONDITIONS = _Schema(
    Conditions, _same("broken settings maximum keeps_state counts_steps distances")
)
_SETTINGS = _Schema(theory.Settings, _same("lr beta1 beta2 lr_power beta1_power beta2_power"))
_STEP_MEAN = _Schema(
    theory.StepMean, {**_same("name steps factor_sums"), "settings": ("settings", _SETTINGS)}
)
_STATE = _Schema(
    MonitorState,
    {
        **_same("full window_length steps seconds last_window"),
        "window": ("window", _WINDOW),
        "non_finite": ("non_finite", _Schema(NonFinite, _same("step tensor"))),
        "sums": ("sums", _SUMS),
        "conditions": ("conditions", _CONDITIONS),
        "step_mean": ("step_mean", _STEP_MEAN),
    },
)


def _stored(value: Any, schema: _Schema) -> dict[str, Any] | None:
    if value is None:
        return None
    return {
        name: getattr(value, x) if isinstance(x, str) else _stored(getattr(value, x[0]), x[1])
        for name, x in schema.fields.items()
    }


def _built(stored: Mapping[str, Any] | None, schema: _Schema) -> Any:
    if stored is None:
        return None
    attributes = (
        (x, stored[name]) if isinstance(x, str) else (x[0], _built(stored[name], x[1]))
        for name, x in schema.fields.items()
    )
    return schema.build(**dict(attributes))


def to_texts(about: About, state: MonitorState) -> dict[str, str]:
    described = {"format": FORMAT, **(_stored(about, _ABOUT) or {})}
    return {"about": json.dumps(described), "course": json.dumps(_stored(state, _STATE))}


def from_texts(checkpoint: Mapping[str, Any]) -> tuple[About, MonitorState]:
    """Raises `KeyError` or `json.JSONDecodeError` for one that is damaged."""
    about = json.loads(checkpoint["about"])
    if about["format"] > FORMAT:
        raise ValueError("The monitor's checkpoint is from a newer nearone. Upgrade to load it.")
    state = json.loads(checkpoint["course"])
    if about["format"] == 1:
        _upgrade_format_1(state)
    return _built(about, _ABOUT), _built(state, _STATE)


def _upgrade_format_1(state: dict[str, Any]) -> None:
    """It had the settings by position, the rule as a Python `repr`, and no gradient norms."""
    conditions, window = state["conditions"], state["window"]
    names = (
        "lr",
        "beta1",
        "beta2",
        "eps",
        "weight_decay",
        "lr_power",
        "beta1_power",
        "beta2_power",
    )
    conditions["settings"] = dict(zip(names, conditions["settings"], strict=False))
    maximum = re.search(r"maximum='(\w+)'", conditions["method"])
    conditions["maximum"] = maximum[1] if maximum else "none"
    conditions["distances"], state["sums"] = conditions["spreads"], state["ledger"]
    window["gradient_norms"] = [math.nan] * len(window["rates"])
    if state["non_finite"]:
        state["non_finite"] = dict(zip(("step", "tensor"), state["non_finite"], strict=True))
