"""The next step for a run that needs no remedy: go on, or decay the rate."""

import math

from nearone.diagnosis.history import History
from nearone.diagnosis.rate import Balance
from nearone.diagnosis.results import Action

_DECAY_SHARE = 0.2
"""Of the steps so far."""


def outlook(history: History, balance: Balance | None) -> Action:
    rates, loss = history.rate.values, history.loss
    if history.is_warming_up:
        return _keep_going("the rate is still warming up")
    if len(rates) > 1 and rates[-1] < 0.9 * rates.max():
        if rates[-1] < 0.01 * rates.max():
            return Action("keep going", "Finish as planned: the rate has decayed to almost zero.")
        return _keep_going("the schedule is already lowering the rate")
    if not balance or math.isnan(balance.fall.error):
        fall = loss[: max(len(loss) // 10, 1)].mean(loss.noise()).minus(loss.latest())
        if fall.low > 0:
            return _keep_going(f"the loss has fallen by about {fall.value:.2g} so far")
        if len(loss) >= 20:
            return _keep_going("the loss has not clearly fallen yet, so look again later")
        return _keep_going("the record shows no reason to change anything yet")

    going_on, decaying = balance.fall, balance.noise_cost
    if balance.is_held_by_noise and decaying > going_on.error:
        steps = int(float(f"{_DECAY_SHARE * history.last_step:.1g}"))
        rival = f"about {going_on.value:.2g}" if going_on.low > 0 else "little"
        text = (
            f"Decay the rate to zero over about {steps:,} steps: that should gain an estimated "
            f"{decaying:.2g}, and training as long again at this rate {rival}."
        )
        return Action("decay", text, decay_steps=steps)
    if going_on.low > 0:
        rival = f"an estimated {decaying:.2g}" if balance.measure.low > 0 else "little"
        return _keep_going(
            f"the loss fell by about {going_on.value:.2g} in {balance.span}, and a decay, which "
            f"can wait until the end, would gain {rival}"
        )
    return Action(
        "keep going",
        "Keep going only if you can wait: neither more steps nor a decay shows a clear gain.",
    )


def _keep_going(reason: str) -> Action:
    return Action("keep going", f"Keep going: {reason}.")
