"""The results of some consecutive steps as one table, and the record's columns from them."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby

import numpy as np
import torch

from nearone.engine.observer import Results
from nearone.engine.parameters import ParameterInfo
from nearone.engine.sharding import Sharding
from nearone.kernels.program import Floats
from nearone.kernels.reductions import MAX, Reduction
from nearone.monitor.statistics import Reported

_SCALAR_COUNT = len(Reported._fields)
_KNOWN_TO_ANY = MAX._replace(numpy=np.fmax)
"""A scalar is the same on every process that has a part of its tensor, and NaN on the others."""


def as_array(steps: Sequence[Results], idle_row: Sequence[float], tensor_count: int) -> Floats:
    """Indexed by column, step and position. Rows on a GPU are fetched in one transfer."""
    array = np.empty((len(steps), tensor_count, len(idle_row)))
    on_gpus, first = [], 0
    # Under one plan each step has the same batches, and those steps are copied together.
    for _, same in groupby(steps, lambda results: [id(batch[0]) for batch in results]):
        run = list(same)
        last = first + len(run)
        if sum(len(positions) for positions, _ in run[0]) < tensor_count:
            array[first:last] = idle_row
        for batch, (positions, rows) in enumerate(run[0]):
            if isinstance(rows, torch.Tensor):
                on_gpus += [(first + i, *results[batch]) for i, results in enumerate(run)]
            else:
                array[first:last, positions] = [results[batch][1] for results in run]
        first = last
    if on_gpus:
        device = on_gpus[0][2].device
        fetched = torch.cat([rows.to(device) for *_, rows in on_gpus]).cpu().numpy()
        for step, positions, _ in on_gpus:
            array[step, positions], fetched = fetched[: len(positions)], fetched[len(positions) :]
    return array.transpose(2, 0, 1)


class StepTable:
    """Each array is indexed by step, and those of `scalars` and `by_tensor` also by position."""

    def __init__(
        self,
        steps: Sequence[Results],
        first_step: int,
        reductions: Mapping[str, Reduction],
        sharding: Sharding,
    ) -> None:
        """It is a collective if the parameters are sharded."""
        idle_row = [math.nan] * _SCALAR_COUNT + [each.identity for each in reductions.values()]
        array = as_array(steps, idle_row, sharding.parameter_count)
        sharding.combine(array, [*[_KNOWN_TO_ANY] * _SCALAR_COUNT, *reductions.values()])
        self.scalars = Reported(*array[:_SCALAR_COUNT])
        self.by_tensor = dict(zip(reductions, array[_SCALAR_COUNT:], strict=True))
        self.totals = {
            name: each.numpy.reduce(self.by_tensor[name], axis=1, initial=each.identity)
            for name, each in reductions.items()
        }
        self.steps = np.arange(first_step, first_step + len(steps))
        self.active = ~np.isnan(self.scalars.t)
        """Which tensors had a gradient."""
        self.moving = self.scalars.lr > 0
        self.w_over_h = np.where(self.moving, self.scalars.c / self.scalars.lr, 0.0)
        self.knows_rule = "min_v" in reductions
        if self.knows_rule:
            weighted = np.where(self.moving, self.by_tensor["weighted_update_square"], 0.0)
            self.step_term = 0.5 * np.einsum("st,st->s", self.w_over_h, weighted)

    def sum_columns(self) -> dict[str, Floats]:
        totals = self.totals
        columns = {
            "gradient_norm": np.sqrt(totals["gradient_square"]),
            "update_norm": np.sqrt(totals["update_square"]),
            "max_gradient_square": np.maximum(totals["max_gradient"], 0.0) ** 2,
        }
        if self.knows_rule:
            columns |= {
                "momentum_norm": np.sqrt(totals["momentum_square"]),
                "min_v": np.where(totals["min_v"] == np.inf, np.nan, totals["min_v"]),
                "step_term": self.step_term,
            }
        return columns | {k: x for k, x in totals.items() if k.endswith(("_start", "_measure"))}

    def setting_columns(
        self, infos: Sequence[ParameterInfo], group_count: int
    ) -> dict[str, Floats]:
        """Tensors that missed steps are further back in a schedule. The furthest on is shown."""
        firsts = {g: next(members).position for g, members in groupby(infos, lambda x: x.group)}
        scalars = self.scalars.lr, self.scalars.gap1, self.scalars.gap2
        lr, gap1, gap2 = settings = np.full((3, len(self.steps), group_count), np.nan)
        for row, values in zip(settings, scalars, strict=True):
            row[:, list(firsts)] = np.fmin.reduceat(values, list(firsts.values()), axis=1)
        by_name = {"lr": lr} | ({"beta1": 1 - gap1, "beta2": 1 - gap2} if self.knows_rule else {})
        return {f"{k}/{g}": x[:, g] for g in range(group_count) for k, x in by_name.items()}
