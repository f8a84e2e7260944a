"""Follow the parameter groups from step to step, rereading only what has changed."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nearone.engine.stages import StepOptions
from nearone.kernels.program import LR_COLUMN

Group = dict[str, Any]


class GroupConfig(NamedTuple):
    """A parameter group, checked and put in the terms that all optimizers share."""

    options: StepOptions
    scalars: Mapping[str, float | Tensor]
    """In the order of `options.scalars`. One stays a tensor if it is on a GPU or needs autograd."""
    max_grad_norm: float | None


Configure = Callable[[Group], GroupConfig]


def _can_change_in_place(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_can_change_in_place, value))
    if isinstance(value, Tensor):
        return value.is_cpu
    return isinstance(value, np.ndarray | Sequence) and not isinstance(value, str)


def common_max_grad_norm(configs: Sequence[GroupConfig]) -> float | None:
    limits = {config.max_grad_norm for config in configs}
    if len(limits) > 1:
        raise ValueError(
            "max_grad_norm limits the norm over all groups, so they must agree on it; got "
            f"{sorted(limits, key=str)}. Pass it to the optimizer and not to a group."
        )
    return limits.pop() if limits else None


class GroupTable:
    """The groups' current scalars, as a table with a row for each."""

    def __init__(self, groups: Sequence[Group], configure: Configure) -> None:
        configs = list(map(configure, groups))
        self.options = [config.options for config in configs]
        self.max_grad_norm = common_max_grad_norm(configs)
        self.table = np.zeros((len(groups), max((len(x.scalars) for x in configs), default=2)))
        self.tensors: list[dict[int, Tensor]] = [{} for _ in groups]
        """For each group, the scalars that stay tensors, by their column. The table has 0."""
        self._seen: list[Group] = [{} for _ in groups]
        """A copy of each group, or nothing if it must be reread at every step."""
        for index, (group, config) in enumerate(zip(groups, configs, strict=True)):
            self._keep(index, group, config)

    def _keep(self, index: int, group: Group, config: GroupConfig) -> None:
        row = list(config.scalars.values())
        self.tensors[index] = tensors = {i: x for i, x in enumerate(row) if isinstance(x, Tensor)}
        self.table[index, : len(row)] = [0.0 if i in tensors else x for i, x in enumerate(row)]
        followed = ("params", "param_names", *["lr"] * (LR_COLUMN not in tensors))
        settings = (value for name, value in group.items() if name not in followed)
        self._seen[index] = {} if any(map(_can_change_in_place, settings)) else dict(group)

    def scalars(self, index: int, device: torch.device) -> list[float | Tensor]:
        row: list[float | Tensor] = self.table[index].tolist()
        for column, tensor in self.tensors[index].items():
            row[column] = tensor if tensor.is_cpu else tensor.to(device)
        return row

    def named_scalars(self, index: int) -> dict[str, float]:
        return dict(zip(self.options[index].scalars, self.table[index].tolist(), strict=False))

    def read_back(self) -> None:
        """Put the scalars that are tensors into the table, for the CPU's kernel."""
        for index, tensors in enumerate(self.tensors):
            for column, tensor in tensors.items():
                self.table[index, column] = tensor.item()

    def refresh(self, groups: Sequence[Group], configure: Configure) -> bool:
        """Take in new numbers. False if a change needs other kernels, and so a new table."""
        if len(groups) != len(self._seen):
            return False
        for index, (group, seen) in enumerate(zip(groups, self._seen, strict=True)):
            # Most schedulers write only the rate, and do so at every step.
            lr = group.get("lr")
            if seen and (lr is not seen.get("lr") or type(lr) is not float):
                self._take_lr(index, lr)
            if len(group) != len(seen) or not all(map(is_, group.values(), seen.values())):
                config = configure(group)
                if (config.options, config.max_grad_norm) != (
                    self.options[index],
                    self.max_grad_norm,
                ):
                    return False
                self._keep(index, group, config)
        return True

    def _take_lr(self, index: int, lr: Any) -> None:
        """An ordinary rate goes straight into the table. Any other has its group reread."""
        seen, rate = self._seen[index], lr
        if isinstance(lr, Tensor) and lr.is_cpu and lr.numel() == 1 and not lr.requires_grad:
            rate = lr.item()
        if (
            isinstance(rate, float)
            and 0 <= rate < math.inf
            and LR_COLUMN not in self.tensors[index]
        ):
            self.table[index, LR_COLUMN], seen["lr"] = rate, lr
        elif lr is not seen.get("lr") or LR_COLUMN not in self.tensors[index]:
            seen.clear()
