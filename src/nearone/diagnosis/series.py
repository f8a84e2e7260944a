"""A quantity by step, and averages of it that one bad batch does not sway."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Steps = NDArray[np.int64]

_SD_PER_MEDIAN_DIFFERENCE = 1.048  # for independent normal noise
_LARGEST = 1e150  # squares of this stay finite


class Estimate(NamedTuple):
    value: float
    error: float
    """The standard error. Both are NaN without data, so that every test then fails."""

    def minus(self, other: "Estimate") -> "Estimate":
        return Estimate(self.value - other.value, math.hypot(self.error, other.error))

    @property
    def low(self) -> float:
        return self.value - 3 * self.error

    @property
    def high(self) -> float:
        return self.value + 3 * self.error


UNKNOWN = Estimate(math.nan, math.nan)


@dataclass(frozen=True)
class Series:
    steps: Steps
    values: Floats

    @classmethod
    def of(cls, steps: Steps, column: Floats | None) -> Self:
        """The steps at which a column, which may be absent, has a finite value."""
        if column is None:
            return cls(steps[:0], np.empty(0))
        known = np.isfinite(column)
        return cls(steps[known], column[known].clip(-_LARGEST, _LARGEST))

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, rows: slice | NDArray[Any]) -> "Series":
        return Series(self.steps[rows], self.values[rows])

    def between(self, first: float, last: float) -> "Series":
        """Both ends included."""
        start = np.searchsorted(self.steps, math.ceil(first))
        return self[start : np.searchsorted(self.steps, math.floor(last), "right")]

    def blocks(self, size: int) -> Floats:
        """The values in rows of this size, without those left over."""
        return self.values[: len(self) // size * size].reshape(-1, size)

    def noise(self) -> float:
        """The standard deviation of one value, from differences, which leave out the trend."""
        if len(self) < 3:
            return math.nan
        return _SD_PER_MEDIAN_DIFFERENCE * float(np.median(np.abs(np.diff(self.values))))

    def mean(self, noise: float | None = None) -> Estimate:
        """With outliers pulled in. `noise` stands in where there are too few values to show it."""
        if not len(self):
            return UNKNOWN
        if noise is None or len(self) >= 10:
            noise = self.noise()
        middle = np.median(self.values)
        reach = 8 * np.median(np.abs(self.values - middle))
        value = float(self.values.clip(middle - reach, middle + reach).mean())
        return Estimate(value, noise / math.sqrt(len(self)))

    def latest(self, share: float = 0.1) -> Estimate:
        """The mean of the last values."""
        return self[-max(1, int(share * len(self))) :].mean(self[-30:].noise())
