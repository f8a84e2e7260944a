"""Combinations of settings, each in range, that are known to go wrong."""

from collections.abc import Iterator

import torch

from nearone import rules
from nearone.optim.programs import Method
from nearone.schedules import Settings


def review(method: Method, settings: Settings) -> Iterator[tuple[str, str]]:
    """Raise for what explodes. Yield a kind and a warning for what is only likely to fail."""
    rule, schedule = method.rule, method.schedule
    beta1, beta2, beta1_power = settings.beta1, settings.beta2, settings.beta1_power
    if not isinstance(rule, rules.Adam) or any(map(torch.is_tensor, (beta1, beta2, beta1_power))):
        return
    rising1 = schedule.beta1 == "rising"
    if rule.maximum == "none":
        if schedule.beta2 == "rising" and not rising1 and beta1 > 0:
            raise ValueError(
                "beta2_power with a constant β1 needs monotone=True. Without a running maximum, "
                "the second step divides the first gradient's momentum by the second gradient "
                "alone, and can move a weight by thousands of times the learning rate."
            )
        if schedule.beta2 == "constant" and (rising1 or beta1**2 > beta2):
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
