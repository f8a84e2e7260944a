"""Check an optimizer's checkpoint, and fit it to the optimizer, without changing either."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from nearone.optim import state as states
from nearone.optim.entries import entries_of
from nearone.optim.groups import Group, Reading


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
    """The saved groups, with the live values of the `settings` that they lack."""
    mine, its = ([len(group["params"]) for group in groups] for groups in (live, saved))
    if mine != its:
        raise ValueError(
            f"The checkpoint's parameter groups have {its} tensors, but this optimizer's "
            f"have {mine}. Build it with the groups that it was saved with."
        )
    return [
        {name: value for name, value in group.items() if name in settings} | saved_group
        for group, saved_group in zip(live, saved, strict=True)
    ]


def restored_state(
    checkpoint: Mapping[str, Any],
    readings: Sequence[Reading],
    live_groups: Sequence[Group],
    live_state: Mapping[Any, Any],
) -> dict[Any, Any]:
    """The state by parameter. Entries that belong to none are kept, as torch does."""
    saved = checkpoint["state"]
    keys = [key for group in checkpoint["param_groups"] for key in group["params"]]
    restored = {key: saved[key] for key in saved.keys() - set(keys)}
    for key, (parameter, _, group, name) in zip(keys, entries_of(live_groups), strict=True):
        if key in saved:
            live, method = live_state.get(parameter, {}), readings[group].method
            restored[parameter] = states.restored(saved[key], live, parameter, method, name)
        elif str(key) in saved:
            raise ValueError(
                f"The checkpoint has the state of {name} under the text {str(key)!r}, as after a "
                "trip through JSON. Turn the keys of its 'state' back into integers."
            )
    return restored
