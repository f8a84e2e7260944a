"""Notice that a run has broken, as its steps arrive, in bounded memory.

The values of each ten steps are reduced to their median, so one bad batch is not a divergence.
Both the monitor and the diagnosis use it.
"""

import math
from collections import deque
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

_BLOCK_STEPS = 10
_PATIENCE = 3
"""The blocks for which a rise, or a recovery, must last."""


def training_loss_name(logged: list[str]) -> str | None:
    """A part of the loss, such as `kl_loss`, may rise in a healthy run, so it does not count."""
    spelt = {"".join(filter(str.isalnum, name.lower())): name for name in reversed(logged)}
    known = "loss", "trainloss", "trainingloss", "losstrain", "trainlossstep", "totalloss"
    return next((spelt[name] for name in known if name in spelt), None)


class Breakage(NamedTuple):
    kind: Literal["non-finite", "diverged"]
    step: int
    quantity: str
    before: float = math.nan
    peak: float = math.nan

    def __str__(self) -> str:
        if self.kind == "non-finite":
            return f"The {self.quantity} was not finite at step {self.step:,}."
        return (
            f"From step {self.step:,} the {self.quantity} rose from about {self.before:.3g} to as "
            f"much as {self.peak:.3g}, and the run has not recovered."
        )


class BreakageDetector:
    """Give it values in order of step, in pieces of any length, and read `breakage`.

    Leave out what is unknown or was not logged: here a NaN is a NaN.
    """

    def __init__(self) -> None:
        self._loss, self._norm = _LossRise(), _NormRise()

    def add_losses(self, steps: ArrayLike, losses: ArrayLike) -> None:
        self._loss.add(steps, losses)

    def add_gradient_norms(self, steps: ArrayLike, norms: ArrayLike) -> None:
        """Those before clipping, if they are known."""
        self._norm.add(steps, norms)

    @property
    def breakage(self) -> Breakage | None:
        """What has broken the run. It is None again if the run recovers."""
        return self._norm.non_finite or self._loss.non_finite or self.divergence()

    @property
    def quiet_levels(self) -> tuple[float, float]:
        """A loss and a gradient norm well below those that would now count as a rise."""
        return self._loss.quiet_level, self._norm.quiet_level

    def divergence(self, *, ended_by_overflow: bool = False) -> Breakage | None:
        """A rise that ends in values that are not finite need not have lasted."""
        if found := self._loss.divergence(ended_by_overflow):
            return found
        found = self._norm.divergence(ended_by_overflow)
        # A loss that has been seen since then is the better judge.
        return found if found and self._loss.blocks_since(found.step) < 2 else None


class _Block(NamedTuple):
    start: int
    stop: int
    last_step: int
    median: float
    spread: float
    most: float


class _Rise:
    """Follows one quantity, and knows since when it has been above its `_limit`."""

    quantity: str

    def __init__(self) -> None:
        self.non_finite: Breakage | None = None
        self.quiet_level = -math.inf
        self._first = math.nan
        self._steps: NDArray[np.int64] = np.empty(0, np.int64)
        self._values: NDArray[np.float64] = np.empty(0)
        self._done = 0
        """How many of those belong to the last finished block. The rest await theirs."""
        self._block_ends: deque[int] = deque(maxlen=2)
        self._rise: Breakage | None = None
        self._recovered_below = math.nan
        self._blocks_above = self._blocks_below = 0
        self._has_lasted = False

    def _limit(self, block: _Block) -> tuple[float, float]:
        """The level before any rise, and the level that counts as one."""
        raise NotImplementedError

    def _learn(self, block: _Block) -> None:
        """Take in a block that is no part of a rise."""
        raise NotImplementedError

    def add(self, new_steps: ArrayLike, new_values: ArrayLike) -> None:
        steps, values = np.asarray(new_steps, np.int64), np.asarray(new_values, np.float64)
        finite = np.isfinite(values)
        if finite.any():
            self.non_finite = None
        if not finite.all():
            since = np.flatnonzero(finite)[-1] + 1 if finite.any() else 0
            if since < len(steps) and not self.non_finite:
                self.non_finite = Breakage("non-finite", int(steps[since]), self.quantity)
            steps, values = steps[finite], values[finite]
        if not len(steps):
            return
        if math.isnan(self._first):
            self._first = float(values[0])
        steps, values = np.r_[self._steps, steps], np.r_[self._values, values]
        # Of a step that is given twice, the last value stands.
        is_last = np.r_[steps[1:] != steps[:-1], True]
        is_last[: self._done] = True
        self._steps, self._values = steps[is_last], values[is_last]
        kept = 0
        for block in (blocks := _finished_blocks(self._steps, self._values, self._done)):
            self._see(block, kept)
            kept, self._done = block.start, block.stop
        if blocks:
            self.quiet_level = -math.inf if self._rise else sum(self._limit(blocks[-1])) / 2
        self._steps, self._values = self._steps[kept:].copy(), self._values[kept:].copy()
        self._done -= kept

    def _see(self, block: _Block, previous_start: int) -> None:
        if not self._rise:
            self._look_for_rise(block, previous_start)
        self._block_ends.append(block.last_step)
        if not self._rise:
            self._learn(block)
            return
        if block.most > self._rise.peak:
            self._rise = self._rise._replace(peak=block.most)
        if block.median > self._recovered_below and (self._has_lasted or self._confirms(block)):
            self._blocks_above, self._blocks_below = self._blocks_above + 1, 0
            # Two values will do where the loss is logged seldom.
            is_long = block.last_step - self._rise.step >= _PATIENCE * _BLOCK_STEPS
            if not self._has_lasted and self._blocks_above >= (2 if is_long else _PATIENCE):
                # A level that hovers about the limit is no recovery: it must come well below.
                self._recovered_below -= max(self._recovered_below - self._rise.before, 0) / 4
                self._has_lasted = True
            return
        self._blocks_below += 1
        if not self._has_lasted or self._blocks_below >= _PATIENCE:
            self._rise, self._has_lasted, self._blocks_above = None, False, 0
            self._learn(block)

    def _confirms(self, block: _Block) -> bool:
        """Whether a block that is above the limit is so beyond doubt."""
        return True

    def _look_for_rise(self, block: _Block, previous_start: int) -> None:
        before, limit = self._limit(block)
        if block.median > limit and self._confirms(block):
            self._begin_rise(slice(previous_start, block.stop), before, limit)

    def _begin_rise(self, rows: slice, before: float, limit: float) -> None:
        values = self._values[rows]
        # The onset is where the excess from there on is greatest, which passes over a stray value.
        excess = np.clip((values - limit) / (limit - before or 1.0), -1, 20)
        step = int(self._steps[rows][np.cumsum(excess[::-1])[::-1].argmax()])
        self._rise = Breakage("diverged", step, self.quantity, before, float(values.max()))
        self._recovered_below, self._blocks_below = limit, 0

    def blocks_since(self, step: int) -> int:
        return sum(end >= step for end in self._block_ends)

    def divergence(self, ended_by_overflow: bool) -> Breakage | None:
        if self._has_lasted or (ended_by_overflow and self._rise):
            return self._rise
        if not ended_by_overflow or len(self._values) < 2:
            return None
        # It may have exploded within the last few steps, before a block could show it.
        before, last = float(self._values[0]), float(self._values[-1])
        limit = before + 10 * max(abs(before), abs(self._first))
        if last < 100 * limit:
            return None
        step = int(self._steps[np.argmax(self._values > limit)])
        return Breakage("diverged", step, self.quantity, before, float(self._values.max()))


class _LossRise(_Rise):
    """A run has diverged if it gives back a third of all that it gained, far beyond its noise."""

    quantity = "loss"

    def __init__(self) -> None:
        super().__init__()
        self._best = math.inf
        self._medians: deque[float] = deque(maxlen=3)
        self._jitter = self._spread = 0.0
        """How much the blocks' medians go up and down, and the values within a block."""
        self._blocks = 0

    def _limit(self, block: _Block) -> tuple[float, float]:
        first, best = self._first, self._best
        if best == math.inf:  # all that is known is one batch's loss, and not its noise
            return first, first + abs(first) * (0.3 if block.stop - block.start >= 5 else 2)
        noise = max(12 * self._jitter, 1.5 * self._spread)
        return best, best + max((first - best) / 3, 0.2 * abs(best), noise)

    def _confirms(self, block: _Block) -> bool:
        is_noise_known = self._best < math.inf
        has_exploded = self._recovered_below < self._first and self._rise is not None
        return is_noise_known or has_exploded or block.median - self._first > 2 * block.spread

    def _look_for_rise(self, block: _Block, previous_start: int) -> None:
        first, size = self._first, abs(self._first)
        if self._blocks < 2 and size and self._is_explosion(block):
            self._begin_rise(slice(previous_start, block.stop), first, first + size)
            # It often falls back to where it began, and stays: the network outputs a constant.
            self._recovered_below = first - 0.35 * size
        else:
            super()._look_for_rise(block, previous_start)

    def _is_explosion(self, block: _Block) -> bool:
        # The first batch may be easy by chance, so the others must differ vastly as well.
        vast, others = 100 * abs(self._first), self._values[max(block.start, 1) : block.stop]
        if block.most < vast:
            return False
        return bool(others.min() > vast or block.most > 100 * min(vast, abs(np.median(others))))

    def _learn(self, block: _Block) -> None:
        self._blocks += 1
        self._medians.append(block.median)
        self._spread = self._averaged(self._spread, block.spread)
        if self._blocks < 3:
            return
        # Only a reversal counts as jitter. A steady rise must not raise its own limit.
        middle = sorted(self._medians)[1]
        self._jitter = self._averaged(self._jitter, abs(self._medians[1] - middle))
        if block.stop - block.start >= 5 or self._blocks >= 8:  # by then the noise is known
            self._best = min(self._best, middle)

    def _averaged(self, mean: float, value: float) -> float:
        if self._blocks > 8:  # the block in which an explosion starts must not pass for noise
            value = min(value, 10 * mean + 0.05 * abs(self._best))
        return mean + (value - mean) / min(self._blocks, 20)


class _NormRise(_Rise):
    """The gradient's norm wanders in healthy runs, so only a vast rise counts."""

    quantity = "gradient norm"

    def __init__(self) -> None:
        super().__init__()
        self._usual = math.nan

    def _limit(self, block: _Block) -> tuple[float, float]:
        usual = self._first if math.isnan(self._usual) else self._usual
        return usual, max(100 * usual, 10 * self._first) if usual else math.inf

    def _learn(self, block: _Block) -> None:
        if not self._usual > 0:
            self._usual = block.median
        # It follows slowly, so that a steady explosion leaves it behind.
        self._usual = min(max(block.median, self._usual / 1.2), self._usual * 1.2)


def _finished_blocks(
    steps: NDArray[np.int64], values: NDArray[np.float64], done: int
) -> list[_Block]:
    """Those after the first `done` rows."""
    numbers = (steps[done:] - 1) // _BLOCK_STEPS
    edges = done + np.flatnonzero(np.diff(numbers)) + 1
    if len(numbers) and steps[-1] % _BLOCK_STEPS == 0:
        edges = np.r_[edges, len(steps)]
    if not len(edges):
        return []
    starts = np.r_[done, edges[:-1]]
    counts = np.minimum(edges - starts, _BLOCK_STEPS)
    places = np.arange(_BLOCK_STEPS)
    rows = np.minimum(starts[:, None] + places, len(values) - 1)
    ordered = np.sort(np.where(places < counts[:, None], values[rows], np.inf))
    lower, median, upper, most = (
        ordered[np.arange(len(starts)), np.rint(share * (counts - 1)).astype(int)]
        for share in (0.25, 0.5, 0.75, 1)
    )
    columns = starts, edges, steps[edges - 1], median, upper - lower, most
    return list(map(_Block._make, zip(*(column.tolist() for column in columns), strict=True)))
