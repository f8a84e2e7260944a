"""The parts of a record that the checks read."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nearone.breakage import training_loss_name
from nearone.diagnosis.clipping import Clipping, undo_clipping
from nearone.diagnosis.series import Series, Steps
from nearone.record import Run

_RESTART_STEPS = 40
_UNCLIPPED = "unclipped_gradient_norm"


@dataclass(frozen=True)
class History:
    run: Run
    steps: Steps
    loss_name: str | None
    loss: Series
    validation: dict[str, Series]
    rate: Series
    """The highest of the groups' rates."""
    group_rates: list[Series]
    gradient_norm: Series
    """Before clipping, where that is known."""
    clipped_norm: Series
    update_norm: Series
    measure: Series
    """g·(θ − θ_s), with θ_s the window's start, and g before clipping where that is known."""
    clipping: Clipping | None

    @classmethod
    def of(cls, run: Run) -> Self:
        columns = run.steps
        steps = columns["step"].astype(np.int64)

        def series(name: str | None) -> Series:
            return Series.of(steps, columns.get(name or ""))

        rates = [name for name in columns if name.startswith("lr/") and name not in run.logged]
        own = {name: column for name, column in columns.items() if name not in run.logged}
        unknown = np.full(len(steps), np.nan)
        clipped, measure = (
            own.get("gradient_norm", unknown),
            own.get("gradient_from_start", unknown),
        )
        unclipped = columns.get(_UNCLIPPED, unknown)
        if (logged := columns.get(f"logged/{_UNCLIPPED}")) is not None:
            # A trainer logs it too. The optimizer's own column does not see the trainer's clipping.
            unclipped = np.fmax(logged, np.where(unclipped > 1.01 * clipped, unclipped, np.nan))
        declared = (run.info.get("groups") or [{}])[0].get("max_grad_norm")
        with np.errstate(all="ignore"):
            norm, clipping = undo_clipping(clipped, unclipped, declared)
            measure = np.where(norm > clipped, measure * norm / clipped, measure)
        if clipping and not clipping.usual_norm and clipping.recent_share > 0.2:
            measure = unknown  # it has been scaled by factors that were not recorded
        loss_name = training_loss_name(run.logged)
        return cls(
            run,
            steps,
            loss_name,
            series(loss_name),
            {name: series(name) for name in run.logged if _is_validation_loss(name)},
            Series.of(steps, np.fmax.reduce([columns[name] for name in rates]) if rates else None),
            [series(name) for name in rates],
            Series.of(steps, norm),
            series("gradient_norm"),
            series("update_norm"),
            Series.of(steps, measure),
            clipping,
        )

    def before(self, step: int) -> Self:
        """Only the earlier steps. Windows, events and clipping stay whole."""
        names = "loss", "rate", "gradient_norm", "clipped_norm", "update_norm", "measure"
        cut: dict[str, Any] = {name: getattr(self, name).between(0, step - 1) for name in names}
        cut["validation"] = {name: v.between(0, step - 1) for name, v in self.validation.items()}
        return replace(self, steps=self.steps[self.steps < step], **cut)

    @property
    def last_step(self) -> int:
        return int(self.steps[-1]) if len(self.steps) else 0

    def events(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in self.run.events if event["kind"] == kind]

    @cached_property
    def first_loss(self) -> float:
        """NaN if the loss was first logged too late to stand for the untrained model's."""
        return float(self.loss.values[0]) if len(self.loss.between(0, 50)) else math.nan

    @cached_property
    def is_warming_up(self) -> bool:
        rates = self.rate.values
        return len(rates) > 2 and bool(rates[-1] >= rates.max() and rates[-1] > rates[-2] > 0)

    @cached_property
    def peak_steps(self) -> Steps:
        """Those at half the peak rate or more. A warm-up or a decay says little of the peak."""
        if not len(self.rate) or self.is_warming_up:
            return self.steps[:0]
        return self.rate[self.rate.values >= self.rate.values.max() / 2].steps

    @cached_property
    def peak_loss(self) -> Series:
        return self.at_peak(self.loss)

    def at_peak(self, series: Series) -> Series:
        return series[np.isin(series.steps, self.peak_steps)]

    def follows_restart(self, steps: Steps) -> NDArray[np.bool_]:
        """A schedule that returns to its earlier peak shakes the loss on purpose."""
        rates = self.rate.values
        earlier_peak = np.maximum.accumulate(rates)[:-1]
        is_restart = (rates[1:] > 3 * rates[:-1]) & (rates[1:] <= 1.1 * earlier_peak)
        restarts = np.r_[-math.inf, self.rate.steps[1:][is_restart]]
        latest = restarts[np.searchsorted(restarts, steps, "right") - 1]
        return np.asarray(steps - latest < _RESTART_STEPS)


def _is_validation_loss(name: str) -> bool:
    return name.lower().startswith(("val", "eval")) and name.lower().endswith("loss")
