"""Warn once, within 50 steps, that a run has broken."""

import math
import warnings
from collections import deque
from collections.abc import Sequence

import numpy as np

from nearone.breakage import BreakageDetector, training_loss_name
from nearone.kernels.program import Floats, Ints
from nearone.monitor.logs import Values

CHECK_STEPS = 10
"""How often `is_due` is to be asked."""
_MOST_SKIPS = 500
_GROWTH = 1.25  # early in a run the levels move fast, so they are renewed often


class Alarm:
    """Feeding the detector costs more than ten small steps, so a cheap test says when to."""

    def __init__(self) -> None:
        self.has_fired = False
        self._message: str | None = None
        self._loss_name: str | None = None
        self.restart()

    def restart(self) -> None:
        self._detector = BreakageDetector()
        self._recent_losses: deque[float] = deque(maxlen=CHECK_STEPS)
        self._steps = self._steps_when_fed = self._last_loss_step = 0
        self.skipped: deque[int] = deque(maxlen=_MOST_SKIPS)
        """Steps that a GPU skipped. They have a row, and their loss is no sign of the weights."""

    def note(self, values: Values) -> None:
        if self._loss_name is None:
            self._loss_name = training_loss_name(list(values))
        if type(loss := values.get(self._loss_name or "")) is float:
            self._recent_losses.append(loss)

    def is_due(self, gradient_norm: float) -> bool:
        """Whether the steps so far should be fed in now. The norm is the latest, or NaN."""
        losses = sorted(self._recent_losses)
        self._recent_losses.clear()
        self._steps += CHECK_STEPS
        loss_level, norm_level = self._detector.quiet_levels
        is_quiet = gradient_norm <= norm_level and (
            not losses or (math.isfinite(sum(losses)) and losses[len(losses) // 2] <= loss_level)
        )
        return not self.has_fired and (not is_quiet or self._steps > _GROWTH * self._steps_when_fed)

    def add_gradient_norms(self, steps: Ints, norms: Floats) -> None:
        """A norm that is not finite is left to `fire`, as its step may have been skipped."""
        if not self.has_fired:
            finite = np.isfinite(norms)
            self._detector.add_gradient_norms(steps[finite], norms[finite])

    def add_logs(self, name: str, steps: Sequence[int], values: Sequence[float], last: int) -> None:
        """Values for steps after the `last` one may yet be replaced, and are left out."""
        if name == self._loss_name and not self.has_fired:
            taken = {step: x for step, x in zip(steps, values, strict=True) if 0 < step <= last}
            for step in self.skipped:
                taken.pop(step, None)
            self._last_loss_step = max(taken, default=self._last_loss_step)
            self._detector.add_losses(list(taken), list(taken.values()))

    def judge(self) -> None:
        self._steps_when_fed = self._steps
        if breakage := self._detector.breakage:
            # A batch with no labels has a NaN loss and harms nothing, so such a loss must last.
            is_brief = breakage.kind == "non-finite" and self._last_loss_step < breakage.step + 3
            if not is_brief:
                self.fire(str(breakage))

    def fire(self, cause: str) -> None:
        if not self.has_fired:
            self.has_fired, self._message = True, cause

    def warn(self) -> None:
        """For the training's thread to call, as the record's may be the one that found it."""
        cause, self._message = self._message, None
        if cause:
            message = f"nearone: the run has broken. {cause} nearone.diagnose says what to do."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
