"""What one window of steps says about the run."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nearone.kernels.program import Floats
from nearone.monitor.block import Block
from nearone.monitor.cooldown import cooldown_gain
from nearone.monitor.plateau import phase_of


@dataclass
class OpenWindow:
    """The window that is being filled. Its fields are plain data, for checkpoints."""

    first_step: int = 1
    gradient_from_start: list[float] = field(default_factory=list)
    momentum_total: float = 0.0
    clip_scales: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    layer_sums: list[list[float]] = field(default_factory=list)
    """For each position: its steps, and its gradients' and updates' sums of squares."""

    def add(self, block: Block) -> None:
        self.gradient_from_start += block.sums["gradient_from_start"].tolist()
        self.momentum_total += float(block.sums["momentum_from_start"].sum())
        self.clip_scales += np.fmin.reduce(block.k.gradient_scale, axis=1, initial=1).tolist()
        self.rates += np.fmax.reduce(block.k.alpha, axis=1, initial=0).tolist()
        parts = block.active, block.tensors["gradient_square"], block.tensors["update_square"]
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
            gain, status = cooldown_gain(
                z / self.clip_scales, np.array(self.rates), is_first=self.first_step == 1
            )
        steps, gradient_squares, update_squares = np.reshape(self.layer_sums, (-1, 3))[
            list(names)
        ].T
        weight_norms, distances = np.sqrt([norm_squares, moved_squares])[:, list(names)]
        return {
            "first_step": self.first_step,
            "step": self.first_step + len(z) - 1,
            "whole": whole,
            "gradient_measure": mean,
            "momentum_measure": self.momentum_total / len(z),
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
