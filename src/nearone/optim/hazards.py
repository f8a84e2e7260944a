"""Settings that are in range, and yet known to go wrong."""

from collections.abc import Iterator

from nearone.engine.groups import GroupConfig
from nearone.optim.checks import SCHEDULED
from nearone.rules.adam import Adam

_ROUNDING = 1e-8  # how far below 0 a schedule's arithmetic can end, in float32 too


def review(config: GroupConfig) -> Iterator[tuple[str, str]]:
    """Raise for what explodes. Yield a kind and a warning for what is only likely to fail."""
    numbers = {name: x for name, x in config.scalars.items() if isinstance(x, float)}
    for name in SCHEDULED:
        if numbers.get(name, 0) < -_ROUNDING:
            yield (
                name,
                f"{name} is {numbers[name]:g}. Steps go on as in torch, but a negative {name} "
                "works against the training. If a schedule has run past its end, stop it at 0.",
            )
    rule = config.options.rule
    if isinstance(rule, Adam) and numbers.keys() >= {"beta1", "beta2", "beta1_power"}:
        yield from _review_betas(rule, numbers["beta1"], numbers["beta2"], numbers["beta1_power"])


def _review_betas(
    rule: Adam, beta1: float, beta2: float, beta1_power: float
) -> Iterator[tuple[str, str]]:
    rising1 = rule.rising_beta1
    if rule.maximum == "none":
        if rule.rising_beta2 and not rising1 and beta1 > 0:
            raise ValueError(
                "beta2_power with a constant β1 needs monotone=True. Without a running maximum, "
                "the second step divides the first gradient's momentum by the second gradient "
                "alone, and can move a weight by thousands of times the learning rate."
            )
        if not rule.rising_beta2 and (rising1 or beta1**2 > beta2):
            subject = "β1 rises to 1, so in time β1²" if rising1 else f"β1² = {beta1**2:.4g}"
            yield (
                "betas",
                f"{subject} exceeds β2 = {beta2:.4g}. Steps then have no bound, and training tends "
                "to diverge or stall. Lower β1, raise β2, or pass monotone=True.",
            )
    if rising1 and beta1_power > 1:
        yield (
            "beta1_power",
            f"With beta1_power = {beta1_power:g}, above 1, new gradients get so little weight that "
            "the momentum freezes and training stalls. Use a value of at most 1.",
        )
