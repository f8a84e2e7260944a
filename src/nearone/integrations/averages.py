"""What the trainers' callbacks for the averaged weights share."""

from collections.abc import Iterable
from typing import Any

from nearone.monitor.attaching import class_name
from nearone.optim.base import Optimizer


def averaging_optimizers(optimizers: Iterable[Any]) -> list[Optimizer]:
    """Those that keep an average, out of a trainer's wrappers. There must be one."""
    inner = []
    for optimizer in optimizers:
        while not isinstance(optimizer, Optimizer) and hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        inner.append(optimizer)
    found = [x for x in inner if isinstance(x, Optimizer) and x.has_average]
    if not found:
        names = ", ".join(map(class_name, inner))
        raise ValueError(
            f"AverageCallback found no averaged weights in {names or 'any optimizer'}. Train with "
            "a nearone optimizer that has ema_decay or ema_power, or with ScheduleFreeAdamW."
        )
    return found
