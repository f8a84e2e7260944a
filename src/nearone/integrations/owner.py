"""What the trainers' callbacks share: one monitor, from the start of training to its end."""

from os import PathLike
from typing import Any, Literal

import torch

from nearone.monitor.monitor import Monitor
from nearone.torch_internals import is_dtensor

Level = Literal["basic", "full"]
RecordPath = str | PathLike[str] | None


class MonitorOwner:
    """A trainer builds its optimizer late, so the monitor is built when training starts."""

    def __init__(self, path: RecordPath, level: Level, window: int) -> None:
        self._path, self._level, self._window = path, level, window
        self._monitor: Monitor | None = None
        self._watching = False

    @property
    def monitor(self) -> Monitor:
        """The latest training's monitor. It still answers after that training has ended."""
        if self._monitor is None:
            raise AttributeError("The callback has no monitor until training starts.")
        return self._monitor

    def _watch(self, optimizer: torch.optim.Optimizer, model: torch.nn.Module) -> None:
        self._monitor = Monitor(
            optimizer, self._path, level=self._level, model=model, window=self._window
        )
        self._watching = True

    def _close(self, error: BaseException | None = None) -> None:
        if self._watching:
            self._watching = False
            # Unlike `close`, this starts no collective after an error, which may be one rank's.
            self.monitor.__exit__(None if error is None else type(error), error, None)

    def _whole_state(self) -> dict[str, Any]:
        """The state with its shards gathered, since trainers keep only the first rank's copy."""
        state = self.monitor.state_dict()
        vectors = state["vectors"]
        for name, vector in vectors.items():
            vectors[name] = (vector.full_tensor() if is_dtensor(vector) else vector).cpu()
        return state
