"""Which samples each step takes."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from nearone.trials.trial import Trial

_DRAWN_AT_ONCE = 4096


def batch_indices(size: int, trial: Trial) -> Iterator[Tensor]:
    """Endless batches, cut from one stream of samples that depends on the seed alone.

    Trials that differ in rate, length or batch size thus see the same samples in the same order,
    which takes most of the noise out of their comparison. A batch may straddle two epochs.
    """
    generator = np.random.default_rng([trial.seed, size])
    waiting = np.empty(0, dtype=np.int64)
    while True:
        if trial.sampling == "epochs":
            drawn = generator.permutation(size)
        else:
            drawn = generator.integers(size, size=_DRAWN_AT_ONCE)
        waiting = np.concatenate([waiting, drawn]) if len(waiting) else drawn
        while len(waiting) >= trial.batch_size:
            yield torch.from_numpy(waiting[: trial.batch_size])
            waiting = waiting[trial.batch_size :]
