"""Fewer points for a long series."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def extremes(values: Array, limit: int) -> NDArray[np.intp]:
    """At most `limit` indices: both ends, and the lowest and highest value of each bucket.

    Drawn as a line they keep every spike, which taking every nth point or averaging would not.
    """
    if len(values) <= limit:
        return np.arange(len(values))
    length = -(-len(values) // ((limit - 2) // 2))
    buckets = np.pad(values, (0, -len(values) % length), "edge").reshape(-1, length)
    starts = np.arange(0, len(values), length)
    chosen = [[0, len(values) - 1], starts + buckets.argmin(1), starts + buckets.argmax(1)]
    return np.unique(np.concatenate(chosen))


def bucket_starts(length: int, count: int) -> NDArray[np.intp]:
    """Where each of at most `count` nearly equal buckets begins."""
    count = min(count, length)
    return np.arange(count) * length // count


def means(values: Array, count: int) -> Array:
    """The means of at most `count` nearly equal buckets."""
    starts = bucket_starts(len(values), count)
    lengths = np.diff(starts, append=len(values))
    return np.add.reduceat(values / np.repeat(lengths, lengths), starts)  # this cannot overflow
