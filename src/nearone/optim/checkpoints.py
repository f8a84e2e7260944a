"""Make an optimizer's checkpoint portable; check one and fit it, without changing the optimizer."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nearone.engine import packing
from nearone.engine.groups import Group
from nearone.engine.parameters import ParameterInfo, parameters_of
from nearone.engine.stages import StepOptions
from nearone.engine.state import (
    State,
    as_counter,
    buffer_dtype,
    check_state,
    convert_moments,
    copy_like,
    options_for,
)
from nearone.optim.checks import PACKED


def plain_data(value: Any) -> Any:
    """Numbers, text and containers from NumPy or a config library, as Python's own.

    `torch.load` refuses any others, and pickling one can take a whole config with it.
    """
    if isinstance(value, np.generic | np.ndarray):
        value = tuple(value.tolist()) if value.ndim else value.item()
    if isinstance(value, bool | bytes | Tensor) or hasattr(value, "_fields"):  # a named tuple
        return value
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, Mapping):
        return {key: plain_data(item) for key, item in value.items()}
    if isinstance(value, Sequence):
        return (list if type(value) is list else tuple)(map(plain_data, value))
    if hasattr(value, "__float__"):
        return int(value) if isinstance(value, int) else float(value)
    return value


def portable(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """With plain data in its groups, and its counters on the CPU.

    torch's default step would wait for a GPU once for each counter that it found there.
    """
    groups = [
        {key: x if key == "params" else plain_data(x) for key, x in group.items()}
        for group in checkpoint["param_groups"]
    ]
    state, on_devices = dict(checkpoint["state"]), defaultdict(list)
    for index, own in state.items():
        for key, x in own.items() if isinstance(own, Mapping) else ():
            if type(x) is Tensor and x.dtype == torch.float64 and not x.dim():
                on_devices[x.device].append((index, key))
    for device, places in on_devices.items():
        if device.type != "cpu":
            counts = torch.stack([state[index][key] for index, key in places]).cpu()
            for (index, key), count in zip(places, counts, strict=True):
                state[index] = {**state[index], key: count.clone()}
    return {**checkpoint, "state": state, "param_groups": groups}


def check_form(checkpoint: object) -> None:
    found = f"a {type(checkpoint).__name__}"
    if isinstance(checkpoint, Mapping):
        if "state" in checkpoint and "param_groups" in checkpoint:
            return
        found = f"the keys {list(checkpoint)[:5]}"
    raise ValueError(
        f"An optimizer's checkpoint has the keys 'state' and 'param_groups', got {found}. "
        "Pass just what optimizer.state_dict() returned."
    )


def merged_groups(
    live: Sequence[Group], saved: Sequence[Group], settings: Collection[str]
) -> list[Group]:
    """The saved groups, with the live values of the `settings` that they lack.

    A packed group stays packed, as the saved form may not fit in memory.
    """
    mine, its = ([len(group["params"]) for group in groups] for groups in (live, saved))
    if mine != its:
        raise ValueError(
            f"The checkpoint's parameter groups have {its} tensors, but this optimizer's "
            f"have {mine}. Build it with the groups that it was saved with."
        )
    return [
        {name: value for name, value in group.items() if name in settings}
        | saved_group
        | ({"state_dtype": PACKED} if group.get("state_dtype") == PACKED else {})
        for group, saved_group in zip(live, saved, strict=True)
    ]


def restored_state(
    checkpoint: Mapping[str, Any],
    options: Sequence[StepOptions],
    live_groups: Sequence[Group],
    live_state: Mapping[Any, Any],
) -> dict[Any, Any]:
    """The state by parameter. Entries that belong to none are kept, as torch does."""
    saved = checkpoint["state"]
    keys = [key for group in checkpoint["param_groups"] for key in group["params"]]
    restored = {key: saved[key] for key in saved.keys() - set(keys)}
    for key, info in zip(keys, parameters_of(live_groups), strict=True):
        if key in saved:
            live = live_state.get(info.parameter, {})
            restored[info.parameter] = _restored(saved[key], live, info, options[info.group])
        elif str(key) in saved:
            raise ValueError(
                f"The checkpoint has the state of {info.name} under the text {str(key)!r}, as "
                "after a trip through JSON. Turn the keys of its 'state' back into integers."
            )
    return restored


def unpacked(checkpoint: dict[str, Any], options: Sequence[StepOptions]) -> dict[str, Any]:
    """With float32 moments in place of packed ones, under torch's names."""
    state, groups = dict(checkpoint["state"]), list(map(dict, checkpoint["param_groups"]))
    for group, own in zip(groups, options, strict=True):
        if group.get("state_dtype") == PACKED:
            del group["state_dtype"]
        plain = replace(own, packed=None, state_dtype=torch.float32)
        for key in group["params"]:
            if (words := state.get(key, {}).get(packing.WORDS)) is not None:
                own_state = state[key] = dict(state[key])
                convert_moments(own_state, words, plain)
                # torch's loader would share these with us, and both would count each step.
                own_state |= {
                    name: own_state[name].clone() for name in own_state.keys() & plain.counters
                }
    return {**checkpoint, "state": state, "param_groups": groups}


def _restored(
    saved: Mapping[str, Any], live: Mapping[str, Any], info: ParameterInfo, options: StepOptions
) -> State:
    """A checkpoint's state for a parameter, checked, and sharing no memory with another's."""
    parameter = info.parameter
    check_state(saved, parameter, options, info.name, is_loaded=True)
    state = {key: value for key, value in saved.items() if value is not None}
    options = options_for(parameter, options)
    for key, value in state.items():
        if key in options.counters or key == packing.UNIT:
            state[key] = counter = as_counter(value, "cpu").clone()
            if not 0 <= counter.item() < math.inf:
                raise ValueError(
                    f"The checkpoint's {key!r} of {info.name} is {counter.item()}, which no run "
                    "can reach. It is damaged; use another."
                )
    convert_moments(state, parameter, options)
    for key, value in state.items():
        if value is not saved.get(key):
            continue  # it has just been made
        if value is live.get(key) or not isinstance(value, Tensor):
            continue  # torch.distributed.checkpoint loads into the live tensors
        if key in options.buffers:
            state[key] = copy_like(parameter, value, buffer_dtype(parameter, options, key))
        else:
            state[key] = value.to(parameter.device, copy=True)
    return state
