"""The rows that some consecutive steps left, as one table, and the record's columns from them."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch

from nearone.kernels.program import COEFFICIENT_COUNT, REDUCE, Floats, Totals, idle_row
from nearone.optim.entries import Entry
from nearone.optim.plan import Results
from nearone.schedules import Coefficients


def table_of(steps: Sequence[Results], totals: Totals, tensor_count: int) -> Floats:
    """Indexed by column, step and position. Rows on a card are fetched in one transfer."""
    idle = idle_row(totals)
    table = np.empty((len(steps), tensor_count, len(idle)))
    on_cards = []
    for step, results in enumerate(steps):
        if sum(len(positions) for positions, _ in results) < tensor_count:
            table[step] = idle
        for positions, rows in results:
            if isinstance(rows, torch.Tensor):
                on_cards.append((step, positions, rows))
            else:
                table[step, positions] = rows
    if on_cards:
        device = on_cards[0][2].device
        fetched = torch.cat([rows.to(device) for *_, rows in on_cards]).cpu().numpy()
        for step, positions, _ in on_cards:
            table[step, positions], fetched = fetched[: len(positions)], fetched[len(positions) :]
    return table.transpose(2, 0, 1)


def take_skip_marks(table: Floats) -> dict[int, int]:
    """Remove the marks of the steps that a card has skipped, giving each one's first bad tensor."""
    squares, idle = table[COEFFICIENT_COUNT], np.isnan(table[0])
    marks = np.isnan(squares) & idle
    if not marks.any():
        return {}
    squares[marks] = 0.0
    return {int(step): int(marks[step].argmax()) for step in marks.any(axis=1).nonzero()[0]}


class Block:
    """Each array is indexed by step, and those of `k` and `tensors` also by position."""

    def __init__(self, table: Floats, totals: Totals, first_step: int) -> None:
        self.k = Coefficients(*table[:COEFFICIENT_COUNT])
        self.tensors = dict(zip(totals, table[COEFFICIENT_COUNT:], strict=True))
        self.sums = {
            name: REDUCE[totals[name]].reduce(x, axis=1) for name, x in self.tensors.items()
        }
        self.steps = np.arange(first_step, first_step + table.shape[1])
        self.active = ~np.isnan(self.k.tick)
        """Which tensors had a gradient."""
        self.moving = self.k.alpha > 0
        self.w_over_h = np.where(self.moving, self.k.c / self.k.alpha, 0.0)
        weighted = np.where(self.moving, self.tensors["weighted_update_square"], 0.0)
        self.step_term = 0.5 * np.einsum("st,st->s", self.w_over_h, weighted)

    def columns(self, entries: Sequence[Entry], has_beta2: Sequence[bool]) -> dict[str, Floats]:
        """`has_beta2` has an entry for each group."""
        sums = self.sums
        columns = {
            "gradient_norm": np.sqrt(sums["gradient_square"]),
            "momentum_norm": np.sqrt(sums["momentum_square"]),
            "update_norm": np.sqrt(sums["update_square"]),
            "max_gradient_square": np.maximum(sums["max_gradient"], 0.0) ** 2,
            "min_v": np.where(sums["min_v"] == np.inf, np.nan, sums["min_v"]),
            "step_term": self.step_term,
        }
        columns |= {name: x for name, x in sums.items() if name.endswith(("_start", "_measure"))}
        firsts = {g: next(members).position for g, members in groupby(entries, lambda e: e.group)}
        # Tensors that missed steps are further back in a schedule. The furthest on is shown.
        settings = np.full((3, len(self.steps), len(has_beta2)), np.nan)
        for row, values in zip(settings, (self.k.alpha, self.k.gap1, self.k.gap2), strict=True):
            row[:, list(firsts)] = np.fmin.reduceat(values, list(firsts.values()), axis=1)
        lr, beta1, beta2 = (
            settings[0],
            1 - settings[1],
            np.where(has_beta2, 1 - settings[2], np.nan),
        )
        for group in range(len(has_beta2)):
            for name, values in ("lr", lr), ("beta1", beta1), ("beta2", beta2):
                columns[f"{name}/{group}"] = values[:, group]
        return columns

    def first_non_finite(self) -> tuple[int, int] | None:
        """The step and the position of the first gradient with a NaN or an infinity."""
        if np.isfinite(self.sums["gradient_square"]).all():
            return None
        # A large finite gradient has an infinite square too.
        bad = np.isnan(self.tensors["gradient_square"]) | (self.tensors["max_gradient"] == np.inf)
        return next(((int(self.steps[s]), int(p)) for s, p in np.argwhere(bad)), None)
