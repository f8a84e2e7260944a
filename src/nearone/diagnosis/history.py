"""The parts of a record that the checks read."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from nearone.breakage import training_loss_name
from nearone.diagnosis.series import Series, Steps
from nearone.record import Run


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

    @classmethod
    def of(cls, run: Run) -> Self:
        columns = run.steps
        steps = columns["step"].astype(np.int64)

        def series(name: str | None) -> Series:
            return Series.of(steps, columns.get(name or ""))

        rates = [name for name in columns if name.startswith("lr/") and name not in run.logged]
        own = {name: column for name, column in columns.items() if name not in run.logged}
        norm, measure = own.get("gradient_norm"), own.get("gradient_from_start")
        if norm is not None and (unclipped := columns.get("unclipped_gradient_norm")) is not None:
            if measure is not None:
                measure = np.where(unclipped > norm, measure * unclipped / norm, measure)
            norm = np.where(np.isnan(unclipped), norm, unclipped)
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
        )

    def before(self, step: int) -> Self:
        """Only the earlier steps. Windows and events stay whole."""
        names = "loss", "rate", "gradient_norm", "clipped_norm", "update_norm", "measure"
        cut: dict[str, Any] = {name: getattr(self, name).between(0, step - 1) for name in names}
        cut["validation"] = {name: v.between(0, step - 1) for name, v in self.validation.items()}
        return replace(self, steps=self.steps[self.steps < step], **cut)

    @property
    def last_step(self) -> int:
        return int(self.steps[-1]) if len(self.steps) else 0

    @property
    def clipping_limit(self) -> float | None:
        """The optimizer's own `max_grad_norm`."""
        limit = (self.run.info.get("groups") or [{}])[0].get("max_grad_norm")
        return float(limit) if limit else None

    @property
    def hides_clipping(self) -> bool:
        return bool(self.clipping_limit) and "unclipped_gradient_norm" not in self.run.steps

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

    def at_peak(self, series: Series) -> Series:
        return series[np.isin(series.steps, self.peak_steps)]


def _is_validation_loss(name: str) -> bool:
    return name.lower().startswith(("val", "eval")) and name.lower().endswith("loss")
