"""Bounds to compare the paper's with."""

import math

from nearone.theory.inputs import Constants, Measure, check_measure, checked_count, checked_number
from nearone.theory.terms import Terms


def cauchy_schwarz(constants: Constants, measure: Measure = "momentum") -> Terms:
    """What the constants give with no analysis, at every step and for any optimizer."""
    check_measure(measure)
    if measure == "momentum":
        return Terms({"DS": constants.D * constants.S})
    return Terms({"DG": constants.D * constants.G})


def lipschitz_adam(
    *,
    L: float,
    G: float,
    excess_loss: float,
    variance: float,
    batch_size: int,
    lr: float,
    beta2: float,
    eps: float,
    steps: int,
) -> Terms:
    """The bound on the mean of E‖∇f‖² that section 3.2.1 quotes for Adam with β1 = 0.

    It assumes an L-Lipschitz gradient, lr = O(1/L) and 1 - β2 = O(1/G²). The paper gives the last
    two only up to constants, so they are not checked. `excess_loss` is f(θ_1) - f(θ*).
    """
    L, G = checked_number("L", L, positive=True), checked_number("G", G)
    lr, eps = checked_number("lr", lr, positive=True), checked_number("eps", eps, positive=True)
    beta2 = checked_number("beta2", beta2, below=1)
    descent = checked_number("excess_loss", excess_loss) / lr / checked_count("steps", steps)
    noise = checked_number("variance", variance) / checked_count("batch_size", batch_size)
    scale = 2 * (math.sqrt(beta2) * G + eps)
    return Terms(
        {
            "descent": scale * descent,
            "adaptivity": scale * noise * G * math.sqrt(1 - beta2) / eps / eps,
            "noise": scale * noise * L * lr / 2 / eps / eps,
        }
    )


def lipschitz_sgd(*, L: float, excess_loss: float, variance: float, steps: int) -> Terms:
    """The bound on the mean of ‖∇f‖² that section 3.2.1 quotes for SGD with lr = 1/L.

    It assumes an L-Lipschitz gradient. `excess_loss` is f(θ_0) - min f.
    """
    L = checked_number("L", L, positive=True)
    descent = 2 * L * checked_number("excess_loss", excess_loss) / checked_count("steps", steps)
    return Terms({"descent": descent, "noise": checked_number("variance", variance)})
