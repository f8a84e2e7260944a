"""Which samples each step takes."""

import copy
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nearone.trials.trial import Trial

_DRAWN_AT_ONCE = 4096


def batch_indices(size: int, trial: Trial) -> Iterator[Tensor]:
    """Endless batches, cut from one stream of samples that depends on the seed alone.

    Trials that differ in rate, length or batch size thus see the same samples in the same order,
    which takes most of the noise out of their comparison. A batch may straddle two epochs.
    """
    waiting = np.empty(0, dtype=np.int64)
    for drawn in _draws(size, trial):
        waiting = np.concatenate([waiting, drawn]) if len(waiting) else drawn
        while len(waiting) >= trial.batch_size:
            yield torch.from_numpy(waiting[: trial.batch_size])
            waiting = waiting[trial.batch_size :]


def _draws(size: int, trial: Trial) -> Iterator[NDArray[np.int64]]:
    if trial.sampling == "independent":
        generator = np.random.default_rng([trial.seed, size])
        while True:
            yield generator.integers(size, size=_DRAWN_AT_ONCE)
    order, generator = _first_epoch(size, trial.seed)
    yield order
    generator = copy.deepcopy(generator)
    while True:
        yield generator.permutation(size)


@lru_cache(maxsize=1)
def _first_epoch(size: int, seed: int) -> tuple[NDArray[np.int64], np.random.Generator]:
    """Kept for the next trial, as shuffling millions of samples can take longer than a probe."""
    generator = np.random.default_rng([seed, size])
    return generator.permutation(size), generator
