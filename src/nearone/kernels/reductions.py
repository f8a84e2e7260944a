"""Sum, max and min, defined once for every back end. Each gives NaN if any of its terms is NaN."""

import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from nearone.rules import xp


class Reduction(NamedTuple):
    name: str
    identity: float
    combine: Callable[[xp.Array, xp.Array], xp.Array]
    """Two traced values into one. The compiled back ends emit this."""
    numpy: np.ufunc
    torch: Callable[..., torch.Tensor]


SUM = Reduction("sum", 0.0, operator.add, np.add, torch.sum)
MAX = Reduction("max", -math.inf, xp.maximum, np.maximum, torch.amax)
MIN = Reduction("min", math.inf, xp.minimum, np.minimum, torch.amin)
