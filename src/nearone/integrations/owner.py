"""What the trainers' callbacks share: one monitor, from the start of training to its end."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from os import PathLike
from typing import Any, Literal

import torch

from nearone.diagnosis import diagnose
from nearone.engine.sharding import is_first_rank
from nearone.monitor.monitor import Monitor
from nearone.torch_internals import is_dtensor

Level = Literal["basic", "full"]
RecordPath = str | PathLike[str] | None

_VERDICTS = ("healthy", "warning", "broken")
_GROWTH = 1.1  # a diagnosis reads the whole record, so a long run gets one ever less often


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
        self._verdict, self._diagnosed_at, self._had_broken = 0, 0, False

    def _figures(self) -> dict[str, float]:
        """The monitor's, and the diagnosis's verdict as its index in `_VERDICTS`."""
        monitor, figures = self.monitor, self.monitor.figures()
        if not (monitor.steps and is_first_rank()):
            return figures
        is_recent = self._diagnosed_at <= monitor.steps < _GROWTH * self._diagnosed_at
        if not is_recent or monitor.has_broken != self._had_broken:
            with suppress(OSError, ValueError):  # the training goes on without a record
                self._verdict = _VERDICTS.index(diagnose(monitor).verdict)
            self._diagnosed_at, self._had_broken = monitor.steps, monitor.has_broken
        return figures | {"verdict": self._verdict}

    def _log_step(self, losses: Sequence[Any], norm: Any) -> None:
        """`losses` add up to the step's. `norm` is the gradient's before the trainer clipped."""
        if losses:
            self.monitor.log(loss=sum(losses))
        if norm is not None:
            self.monitor.log(unclipped_gradient_norm=norm)

    def _log_metrics(self, metrics: Mapping[str, Any]) -> None:
        """Those of an evaluation that are single numbers."""
        for name, value in metrics.items():
            if isinstance(value, int | float) or (torch.is_tensor(value) and value.numel() == 1):
                self.monitor.log(**{name: value})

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
