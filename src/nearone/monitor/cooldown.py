"""Estimate the loss that decaying the rate to zero would gain.

Follow z_k = g_k·(θ_k - θ_s) through a window. Noise makes the weights rattle in a basin, and once
they have forgotten θ_s this adds a constant to z: twice the loss that the rattling costs. Steady
descent subtracts the loss it has gained since θ_s, which grows with k. So a line through z tells
them apart. A decay removes the rattling, and goes on descending at half speed while it lasts.
"""

import numpy as np

from nearone.kernels.program import Floats

DECAY_SHARE = 0.6
"""The length of the decay that the estimate is for, in windows."""
_FORGETTING_SHARE = 0.2
_SHORTEST_WINDOW = 50
_WIDEST_RATE_RANGE = 2.0
_OUTLIER = 8.0


def cooldown_gain(
    z: Floats, gradient_norms: Floats, rates: Floats, *, is_first: bool
) -> tuple[float | None, str]:
    """The estimate and what it is, or None and why there is none. An unknown norm is NaN."""
    if not np.isfinite(z).all():
        return None, "the window has values that are not finite."
    if len(z) < _SHORTEST_WINDOW:
        return None, f"it takes a window of at least {_SHORTEST_WINDOW} steps."
    if is_first:
        return None, "in the first window the descent is still far from steady."
    if not 0 < rates.max() <= _WIDEST_RATE_RANGE * rates.min():
        return None, "the rate was 0, or changed by more than a factor 2, within the window."
    known = gradient_norms[gradient_norms > 0]
    if len(known) and known.max() > _OUTLIER * np.median(known):
        times = f"{known.max() / np.median(known):.0f} times"
        return None, f"a gradient of {times} the usual norm disturbed the window."

    steps = np.arange(len(z))[int(_FORGETTING_SHARE * len(z)) :]
    (slope, rattling), covariance = np.polyfit(steps, z[steps], 1, cov=True)
    if rattling <= 0:
        return None, "the run is in plain descent, and noise is not holding it up."
    decay_steps = DECAY_SHARE * len(z)
    # Both parts are in proportion to the rate, and the decay would start from the last one.
    weights = np.array([-decay_steps / 2, 1 / 2]) * rates[-1] / rates.mean()
    gain = float(weights @ (slope, rattling))
    if gain <= 2 * np.sqrt(weights @ covariance @ weights):
        return None, "the estimate cannot be told from 0 in this window's noise."
    return gain, f"an estimate, for a linear decay to zero over {decay_steps:.0f} steps."
