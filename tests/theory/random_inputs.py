"""Seeded constants and settings, spread over each theorem's range."""

from nearone.theory import Constants, Settings

NAMES = ("3.1", "3.2", "3.3", "3.4", "3.5", "3.6")
MEASURES = ("momentum", "gradient")


def random_constants(rng):
    D, G, M = 10 ** rng.uniform(-1, 1, 3)
    return Constants(
        D=D,
        D_tilde=D * D * rng.uniform(0.1, 1),
        G=G,
        B=G * rng.uniform(1, 3),
        M=M,
        v_min=M * 10 ** rng.uniform(-4, 0),
        d=rng.integers(1, 50),
        variance=rng.uniform(0, 5),
        batch_size=rng.integers(1, 64),
    )


def random_settings(rng, name):
    a, b2 = rng.uniform(0.05, 0.5), rng.uniform(0.05, 0.95)
    powers = {
        "3.2": {"lr_power": a, "beta1_power": a * rng.uniform(0.2, 1), "beta2_power": b2},
        "3.4": {"beta2_power": 2 * b2},
        "3.5": {"lr_power": 1.9 * a},
        "3.6": {"lr_power": a, "beta2_power": b2},
    }
    beta1, beta2 = 1 - 10 ** rng.uniform(-3, -0.1, 2)
    return Settings(10 ** rng.uniform(-3, 0), beta1, beta2, **powers.get(name, {}))
