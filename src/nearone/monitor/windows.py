"""What one window of steps says about the run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nearone.kernels.program import Floats
from nearone.monitor.cooldown import cooldown_gain
from nearone.monitor.plateau import phase_of
from nearone.monitor.step_table import StepTable


@dataclass
class OpenWindow:
    """The window that is being filled."""

    first_step: int = 1
    gradient_from_start: list[float] = field(default_factory=list)
    gradient_norms: list[float] = field(default_factory=list)
    momentum_total: float | None = 0.0
    clip_scales: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    layer_sums: list[list[float]] = field(default_factory=list)
    """For each position: its steps, and its gradients' and updates' sums of squares."""

    def add(self, table: StepTable) -> None:
        self.gradient_from_start += table.totals["gradient_from_start"].tolist()
        self.gradient_norms += np.sqrt(table.totals["gradient_square"]).tolist()
        if table.knows_rule and self.momentum_total is not None:
            self.momentum_total += float(table.totals["momentum_from_start"].sum())
        else:
            self.momentum_total = None
        self.clip_scales += np.fmin.reduce(table.scalars.gradient_scale, axis=1, initial=1).tolist()
        self.rates += np.fmax.reduce(table.scalars.lr, axis=1, initial=0).tolist()
        parts = table.active, table.by_tensor["gradient_square"], table.by_tensor["update_square"]
        sums = np.stack([part.sum(axis=0) for part in parts], axis=1)
        self.layer_sums = (sums + self.layer_sums if self.layer_sums else sums).tolist()

    def renumber(self, moves: Mapping[int, int], tensor_count: int) -> None:
        moved = {moves[old]: sums for old, sums in enumerate(self.layer_sums) if sums[0]}
        self.layer_sums = [moved.get(position, [0.0] * 3) for position in range(tensor_count)]

    def summary(
        self, length: int, names: Mapping[int, str], norm_squares: Floats, moved_squares: Floats
    ) -> dict[str, Any]:
        """The arrays have each position's squared norm, and squared distance from the start."""
        z = np.array(self.gradient_from_start)
        mean, error = float(z.mean()), float(z.std() / math.sqrt(len(z)))
        whole = len(z) == length
        gain, status = None, f"the window has only {len(z)} of its {length} steps."
        if whole:
            scales, rates = np.array(self.clip_scales), np.array(self.rates)
            norms = np.array(self.gradient_norms) / scales
            gain, status = cooldown_gain(z / scales, norms, rates, is_first=self.first_step == 1)
        steps, gradient_squares, update_squares = np.reshape(self.layer_sums, (-1, 3))[
            list(names)
        ].T
        weight_norms, distances = np.sqrt([norm_squares, moved_squares])[:, list(names)]
        return {
            "first_step": self.first_step,
            "step": self.first_step + len(z) - 1,
            "whole": whole,
            "gradient_measure": mean,
            "momentum_measure": self.momentum_total and self.momentum_total / len(z),
            "standard_error": error,
            "phase": phase_of(mean, error),
            "cooldown_gain": gain,
            "cooldown_status": status,
            "layers": {
                "name": list(names.values()),
                "weight_norm": weight_norms.tolist(),
                "gradient_norm": np.sqrt(gradient_squares / steps).tolist(),
                "update_norm": np.sqrt(update_squares / steps).tolist(),
                "moved": distances.tolist(),
            },
        }
