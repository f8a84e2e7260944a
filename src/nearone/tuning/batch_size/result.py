"""What `critical_batch_size` returns, and its printed form."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from nearone.tuning.batch_size.fit import CONFIDENCE, Knee

Status = Literal["found", "already met", "unreached", "beyond", "below", "unresolved"]

_TOO_FEW_STEPS = 5


@dataclass(frozen=True)
class BatchPoint:
    """One measured batch size: its best rate, its steps to the target, and the time of one."""

    batch_size: int
    lr: float
    steps: float
    step_seconds: float

    @property
    def samples(self) -> float:
        return self.steps * self.batch_size

    @property
    def seconds(self) -> float:
        return self.steps * self.step_seconds


@dataclass(frozen=True, kw_only=True)
class CriticalBatchSize:
    """The batch size that takes twice the fewest steps, and twice the fewest samples, to a loss.

    Attributes:
        status: only "found" comes with a `value`. The target may be "already met" before training
            or "unreached"; the knee may be "beyond" the largest batch allowed or "below" the
            smallest; or too few sizes reached the target, which leaves it "unresolved".
        reason: for any other status than "found", the cause and the way out.
        judged_on: "validation" or "training": the loss that the target is for.
        curve: the sizes that reached the target, in rising order.
        missed: the sizes that were tried after the first success, and did not reach it.
        fit: K(b) = K_min (1 + b_crit / b) through the curve, if that has two sizes or more.
        samples_used: the training samples of every trial, whether run now or found in a cache.
    """

    status: Status
    reason: str
    target_loss: float
    judged_on: str
    curve: tuple[BatchPoint, ...]
    missed: tuple[int, ...]
    fit: Knee | None
    samples_used: int

    @property
    def value(self) -> float | None:
        return self.fit.value if self.fit and self.status == "found" else None

    @property
    def low(self) -> float | None:
        """The lower end of a 90% interval; 0 if it is open."""
        return self.fit.low if self.fit else None

    @property
    def high(self) -> float | None:
        """The upper end of a 90% interval; inf if it is open."""
        return self.fit.high if self.fit else None

    @property
    def fastest(self) -> int | None:
        """The batch size with the least wall time to the target, within the measured range."""
        if not self.fit:
            return None
        sizes = [point.batch_size for point in self.curve]
        between = [2**k for k in range(sizes[-1].bit_length()) if 2**k > sizes[0]]
        return min(sorted({*sizes, *between}), key=lambda size: self.at(size).seconds)

    def at(self, batch_size: int) -> BatchPoint:
        """Estimates for any size in the measured range: fitted steps, and the rest interpolated."""
        sizes = [point.batch_size for point in self.curve]
        if not self.fit:
            raise ValueError(f"There is no curve to read. {self.reason}")
        if not sizes[0] <= batch_size <= sizes[-1]:
            raise ValueError(
                f"batch_size must be in the measured range, {sizes[0]} to {sizes[-1]}; "
                f"got {batch_size}."
            )
        log_rates = np.log([point.lr for point in self.curve])
        return BatchPoint(
            batch_size,
            lr=math.exp(np.interp(math.log(batch_size), np.log(sizes), log_rates)),
            steps=self.fit.steps(batch_size),
            step_seconds=float(np.interp(batch_size, sizes, [p.step_seconds for p in self.curve])),
        )

    def __str__(self) -> str:
        heading = f"Critical batch size for a {self.judged_on} loss of {self.target_loss:g}"
        value = self.value
        lines = [f"{heading}: " + (f"{_count(value)} (estimate)" if value else self.status)]
        if self.reason:
            lines.append(self.reason)
        if self.fit:
            lines.append(f"{CONFIDENCE:.0%} interval (estimate): {_span(self.fit)}")
        if self.curve:
            lines += ["", *self._table(), ""]
        if self.missed:
            lines.append(f"No rate reached the target at batch {', '.join(map(str, self.missed))}.")
        lines += self._readings()
        lines.append(f"Samples used: {self.samples_used:,} (exact)")
        return "\n".join(lines)

    def _table(self) -> list[str]:
        rows = [("batch", "best rate", "steps", "samples", "seconds")] + [
            (f"{p.batch_size:,}", f"{p.lr:.2g}", *map(_count, (p.steps, p.samples, p.seconds)))
            for p in self.curve
        ]
        return ["".join(cell.rjust(11) for cell in row) for row in rows]

    def _readings(self) -> list[str]:
        if not self.fit or not (fastest := self.fastest):
            return []
        lines, point = [], self.at(fastest)
        if self.value:
            steps = self.fit.fewest_steps
            lines.append(
                f"Fewest steps, at a huge batch: {_count(steps)}. Fewest samples, at a tiny one: "
                f"{_count(steps * self.value)} (estimates)"
            )
        edge = {self.curve[0].batch_size: "smallest", self.curve[-1].batch_size: "largest"}
        which = f", the {edge[fastest]} tried" if fastest in edge else ""
        lines.append(
            f"Fastest on this machine: batch {fastest:,}{which}, at a rate of {point.lr:.2g}, "
            f"in {_count(point.seconds)} s (estimate)"
        )
        if self.curve[-1].steps < _TOO_FEW_STEPS:
            lines.append(
                f"The target takes under {_TOO_FEW_STEPS} steps, too few to say much about "
                "training. Choose a lower target_loss."
            )
        return lines


def _count(number: float) -> str:
    return f"{number:,.0f}" if number >= 10 else f"{number:.2g}"


def _span(fit: Knee) -> str:
    if math.isinf(fit.high):
        return f"{_count(fit.low)} or more" if fit.low else "open at both ends"
    return f"{_count(fit.low)} to {_count(fit.high)}" if fit.low else f"up to {_count(fit.high)}"
