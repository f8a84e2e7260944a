"""Bounds on a window's mean measure, for any schedule, any eps and any rule of Adam's form."""

from nearone.theory.five_terms import assemble, momentum_scales
from nearone.theory.inputs import Constants, Measure, check_measure, checked_number
from nearone.theory.terms import Terms
from nearone.theory.window import Window

# V is a long sum of differences that may have been taken in float32.
_ROUNDING = 1e-3


def general(
    constants: Constants, window: Window, measure: Measure = "momentum", *, monotone: bool = False
) -> Terms:
    """The general bound (G): the theorems' five terms, before a schedule is put in.

    `monotone` states that w never falls, which gives the T1 that shrinks with the steps.
    """
    _check(window, measure)
    if window.decay_sum:
        raise ValueError("The general bound does not cover weight decay; the lean bound does.")
    if window.beta1_min == 0:
        raise ValueError(
            "The general bound divides by beta1, which is 0 at some step; the lean bound does not."
        )
    S = constants.S
    if not monotone:
        first_sum, first_scale = window.t1_sum, constants.D * S
    elif constants.d * window.w_max_last * (1 + _ROUNDING) >= window.V:
        first_sum = window.w_max_last / (2 * window.beta1_last)
        first_scale = constants.d * constants.D_tilde
    else:
        raise ValueError(
            "The monotone form needs step sizes that never grow, but they grew in this window."
        )
    sums = first_sum, window.t2_sum, window.t3_sum, window.t4_sum, window.t5_sum
    return assemble(
        ("T1", "T2", "T3", "T4", "T5"),
        [total / window.steps for total in sums],
        (first_scale, S * S, *momentum_scales(constants)),
        measure,
    )


def lean(
    constants: Constants,
    window: Window,
    measure: Measure = "momentum",
    *,
    reference_norm: float = 0.0,
) -> Terms:
    """The lean bound (L): the general bound without the terms and factors that only enlarge it.

    With weight decay it needs `reference_norm`, the norm ‖θ‖ of the reference.
    """
    _check(window, measure)
    norm = checked_number("reference_norm", reference_norm)
    N, S = window.steps, constants.S
    L1 = constants.D_tilde * window.V / (2 * N)
    L2 = S * S * window.inverse_w_sum / (2 * N)
    if measure == "momentum":
        if not window.decay_sum:
            return Terms({"L1": L1, "L2": L2})
        return Terms({"L1": L1, "L2": 2 * L2, "L_decay": norm * norm * window.decay_sum / (4 * N)})
    if window.decay_sum:
        raise ValueError("With weight decay the lean bound covers only the momentum measure.")
    if not window.beta1_min == window.beta1_max < 1:
        raise ValueError(
            "The lean bound covers the gradient measure only if beta1 is constant and below 1."
        )
    r = window.beta1_max / (1 - window.beta1_max)
    return Terms({"L1": L1, "L2": (1 + 2 * r) * L2, "L_lag": 2 * r * constants.D * S / N})


def _check(window: Window, measure: Measure) -> None:
    check_measure(measure)
    if not window.steps:
        raise ValueError("There is no step to bound yet.")
    if window.unweighted_steps:
        raise ValueError(
            "The bound needs a learning rate above 0 and finite gradients, "
            f"which {window.unweighted_steps} of the {window.steps} steps lack."
        )
    if window.overshooting_steps:
        raise ValueError(
            "The bound needs lr * weight_decay below 1, "
            f"which {window.overshooting_steps} of the {window.steps} steps lack."
        )
