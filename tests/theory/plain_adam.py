"""The paper's Algorithm 1 as a plain float64 loop that stores everything."""

from dataclasses import dataclass

import numpy as np

from nearone.theory import Constants, Window


@dataclass
class Trajectory:
    """One row a step; `theta` also has the iterate after the last step."""

    theta: np.ndarray
    g: np.ndarray
    m: np.ndarray
    v: np.ndarray
    w: np.ndarray
    beta1: np.ndarray
    decay: np.ndarray

    def measure(self, kind, reference):
        """The measure at each step."""
        direction = self.m if kind == "momentum" else self.g
        return (direction * (self.theta[:-1] - reference)).sum(axis=1)

    def constants(self, reference):
        offset = self.theta - reference
        largest_gradient = np.linalg.norm(self.g, axis=1).max()
        return Constants(
            D=np.linalg.norm(offset, axis=1).max(),
            D_tilde=(offset**2).max(),
            G=largest_gradient,
            B=largest_gradient,
            M=(self.g**2).max(),
            v_min=self.v.min(),
            d=self.g.shape[1],
        )

    def window(self, start):
        """The steps from `start` on."""
        w, window = self.w[start:], Window()
        window.add(
            beta1=self.beta1[start:],
            w_min=w.min(axis=1),
            w_max=w.max(axis=1),
            w_rise=np.diff(w, axis=0, prepend=0).clip(min=0).sum(axis=1),
            decay=self.decay[start:],
        )
        return window


def adam(gradient, theta, last_step, schedule, *, monotone=False, eps=0.0, weight_decay=0.0):
    """Run steps 0 to `last_step`. `schedule(k)` gives α, β1 and β2."""
    thetas, rows = [np.array(theta, dtype=float)], []
    m = v = v_hat = 0.0
    for k in range(last_step + 1):
        lr, beta1, beta2 = schedule(k)
        g = gradient(thetas[-1])
        m = beta1 * m + (1 - beta1) * g
        v = beta2 * v + (1 - beta2) * g * g
        corrected = v / (1 - beta2 ** (k + 1))
        v_hat = np.maximum(v_hat, corrected) if monotone else corrected
        c, h, keep = 1 - beta1 ** (k + 1), np.sqrt(v_hat) + eps, 1 - lr * weight_decay
        thetas.append(keep * thetas[-1] - lr * m / (c * h))
        rows.append((g, m, v, c * h / lr, beta1, weight_decay * c * h.max() / keep))
    return Trajectory(np.array(thetas), *map(np.array, zip(*rows, strict=True)))


def power_schedule(settings):
    """Equations (3.1), (3.3), (3.6), (3.7) and (3.8), by which powers `settings` has."""
    a, b1, b2 = settings.lr_power, settings.beta1_power, settings.beta2_power

    def schedule(k):
        n = max(k, 1)
        return (
            settings.lr / n**a if a else settings.lr,
            1 - n**-b1 if b1 else settings.beta1,
            (1 - n**-b2) ** (1 / (k + 1)) if b2 else settings.beta2,
        )

    return schedule
