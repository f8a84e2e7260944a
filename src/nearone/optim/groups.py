"""Follow the parameter groups from step to step, rereading only what has changed."""

from collections.abc import Callable, Sequence
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch

from nearone.optim.checks import number
from nearone.optim.programs import Method
from nearone.schedules import Settings

Group = dict[str, Any]
_LR = Settings._fields.index("lr")


class Reading(NamedTuple):
    """A group, checked and put in the terms that all optimizers share."""

    method: Method
    settings: Settings
    max_grad_norm: float | None


def _can_change_in_place(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_can_change_in_place, value))
    return isinstance(value, list | np.ndarray) or (
        isinstance(value, torch.Tensor) and value.is_cpu
    )


def common_max_grad_norm(readings: Sequence[Reading]) -> float | None:
    limits = {reading.max_grad_norm for reading in readings}
    if len(limits) > 1:
        raise ValueError(
            "max_grad_norm limits the norm over all groups, so they must agree on it; got "
            f"{sorted(limits, key=str)}. Pass it to the optimizer and not to a group."
        )
    return limits.pop() if limits else None


class GroupTable:
    """The groups' settings: as a table for the kernels, and as given for the eager back end."""

    def __init__(self, groups: Sequence[Group], read: Callable[[Group], Reading]) -> None:
        self.readings = [read(group) for group in groups]
        self.max_grad_norm = common_max_grad_norm(self.readings)
        self.table = np.zeros((len(groups), len(Settings._fields)))
        self.tensors: list[dict[int, torch.Tensor]] = [{} for _ in groups]
        """For each group, the settings that stay tensors, by their column. The table has 0."""
        self._seen: list[Group] = [{} for _ in groups]
        for index, group in enumerate(groups):
            self._keep(index, group, self.readings[index])

    def _keep(self, index: int, group: Group, reading: Reading) -> None:
        self.readings[index] = reading
        tensors = {i: x for i, x in enumerate(reading.settings) if isinstance(x, torch.Tensor)}
        self.tensors[index] = tensors
        self.table[index] = [0.0 if i in tensors else x for i, x in enumerate(reading.settings)]
        # `refresh` reads the rate at every step, unless it has to stay a tensor.
        followed = ("params", "param_names", *["lr"] * (_LR not in tensors))
        settings = (value for name, value in group.items() if name not in followed)
        self._seen[index] = {} if any(map(_can_change_in_place, settings)) else dict(group)

    def settings(self, index: int, device: torch.device) -> Settings:
        row = self.table[index].tolist()
        for column, tensor in self.tensors[index].items():
            row[column] = tensor if tensor.is_cpu else tensor.to(device)
        return Settings(*row)

    def read_back(self) -> None:
        """Put the settings that are on a card into the table, for tensors that are not on it."""
        for index, tensors in enumerate(self.tensors):
            for column, tensor in tensors.items():
                self.table[index, column] = tensor.item()

    def refresh(self, groups: Sequence[Group], read: Callable[[Group], Reading]) -> bool:
        """Take in new numbers. False if a change needs other kernels, and so a new table."""
        for index, (group, seen) in enumerate(zip(groups, self._seen, strict=True)):
            lr = group["lr"]
            # Most schedulers write only the rate, and do so at every step.
            if (
                seen
                and (type(lr) is not float or lr is not seen["lr"])
                and _LR not in self.tensors[index]
            ):
                rate = number("lr", lr, tracked=self.readings[index].method.tracked)
                if type(rate) is float:
                    self.table[index, _LR], seen["lr"] = rate, lr
                else:
                    seen.clear()
            if len(group) != len(seen) or not all(map(is_, group.values(), seen.values())):
                reading = read(group)
                if reading.method != self.readings[index].method:
                    return False
                if reading.max_grad_norm != self.max_grad_norm:
                    return False
                self._keep(index, group, reading)
        return True
