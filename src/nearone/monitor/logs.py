"""The user's logged values, on their way to the row of the latest step."""

from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from nearone.kernels.gpu.transfers import fetched

Values = dict[str, float | Tensor]


class SkipSensor:
    """Knows whether a step has been tried, and not taken, since the latest one.

    GradScaler skips a step without calling the optimizer. But before each try it asks whether the
    optimizer `_step_supports_amp_scaling`. This stands in for that flag, and always says no.
    """

    def __init__(self) -> None:
        self.was_tried = False

    def attach(self, optimizer: Any) -> None:
        optimizer._step_supports_amp_scaling = self

    def __bool__(self) -> bool:
        self.was_tried = True
        return False


class Logs:
    """The training's thread adds to it, and any thread may drain it."""

    def __init__(self) -> None:
        self.skips = SkipSensor()
        self._waiting: deque[tuple[int, Values]] = deque()
        self._names_in_row: set[str] | None = None
        """None for a row from before a checkpoint, which may have any."""

    def start_row(self, *, resumed: bool = False) -> None:
        self.skips.was_tried = False
        self._names_in_row = None if resumed else set()

    def add(self, step: int, values: Values) -> None:
        """After a skipped step, the row keeps what it has: the new loss is another batch's."""
        names = self._names_in_row
        if self.skips.was_tried:
            values = {} if names is None else {k: v for k, v in values.items() if k not in names}
        if names is not None:
            names.update(values)
        self._waiting.append((step, values))

    def drain(self) -> Iterator[tuple[str, list[int], list[float]]]:
        """Each name that is waiting, with its steps and values."""
        steps, numbers = defaultdict(list), defaultdict(list)
        for _ in range(len(self._waiting)):
            step, values = self._waiting.popleft()
            for name, value in values.items():
                steps[name].append(step)
                numbers[name].append(value)
        for name in steps:
            yield name, steps[name], fetched(numbers[name])
