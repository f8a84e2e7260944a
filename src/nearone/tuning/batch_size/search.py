"""Which batch sizes to measure: a hunt for a first success, then a ladder across the knee."""

import math
from dataclasses import dataclass, field, replace
from statistics import geometric_mean

from nearone.trials import Result, Trial
from nearone.tuning.batch_size.fit import Knee, fit_knee
from nearone.tuning.batch_size.race import Racer, evaluation_interval, lowest_loss, steps_to_target

FIRST_STEPS = 32
_FIRST_BATCH = 4
# Samples are what a search pays, and below the knee a smaller batch takes no more of them.
_STEPS_OVER_BATCH = 16
_RUNG = 4  # the widest ratio of neighbouring sizes
# How far past the knee the ladder goes. A size above costs in proportion, and one below does not.
_ABOVE, _BELOW = 2, 3
_PATIENCE = (2, 8)  # a race's length over the expected steps, and that of a second attempt


@dataclass
class Search:
    """The state of one search. `template` holds all that its trials share."""

    racer: Racer
    template: Trial
    smallest: int
    largest: int
    repeats: int
    # By batch size, the best result of each seed that reached the target.
    winners: dict[int, list[Result]] = field(default_factory=dict)
    missed: list[int] = field(default_factory=list)

    def hunt(self) -> Result:
        """Race with twice the steps and twice the batch each round, until some rate gets there."""
        lr, steps, max_steps = (
            self.template.optimizer_default("lr"),
            FIRST_STEPS,
            self.template.steps,
        )
        while True:
            size = self._allowed(max(steps // _STEPS_OVER_BATCH, _FIRST_BATCH))
            best = self._race(size, lr, steps / 2, steps, self.template.seed)
            if best.status == "reached" or not best.steps or steps >= max_steps:
                return best
            if lowest_loss(best) < best.curve[0][1]:  # a round without gain says nothing of rates
                lr = best.trial.lr
            steps = min(2 * steps, max_steps)

    def climb(self, first: Result) -> None:
        """From the hunt's success, add sizes until they lie well on both sides of the knee."""
        size = first.trial.batch_size
        self.winners[size] = [first]
        self.winners[size] += self._measure(size, first.trial.lr, self.steps(size), self._seeds[1:])
        while next_size := self._next_size():
            size, knee = next_size, self._working_knee()
            near = min(self.winners, key=lambda known: abs(math.log(known / size)))
            ratio = knee.steps(size) / knee.steps(near)
            # Adam's best rate rises as the root of the batch, and levels off as the steps do.
            lr = self.rate(near) / math.sqrt(ratio)
            if winners := self._measure(size, lr, self.steps(near) * ratio, self._seeds):
                self.winners[size] = winners
            else:
                self.missed.append(size)

    def steps(self, size: int) -> float:
        return geometric_mean(self._steps_by_seed(size))

    def rate(self, size: int) -> float:
        return geometric_mean(result.trial.lr for result in self.winners[size])

    def fit(self) -> Knee | None:
        if len(self.winners) < 2:
            return None
        return fit_knee((size, k) for size in self.winners for k in self._steps_by_seed(size))

    @property
    def _seeds(self) -> range:
        return range(self.template.seed, self.template.seed + self.repeats)

    def _steps_by_seed(self, size: int) -> list[float]:
        return list(filter(None, map(steps_to_target, self.winners[size])))

    def _working_knee(self) -> Knee:
        """The fit, or while there is only one size, a guess that the knee is a rung above it."""
        size = min(self.winners)
        return self.fit() or Knee(_RUNG * size, 0, math.inf, self.steps(size) / (1 + _RUNG))

    def _next_size(self) -> int | None:
        bottom, top, knee = min(self.winners), max(self.winners), self._working_knee().value
        up = self._allowed(top * (2 if 2 * top >= _ABOVE * knee else _RUNG))
        if top < _ABOVE * knee and up > top and not any(size > top for size in self.missed):
            return up
        down = self._allowed(bottom // _RUNG)
        too_high = bottom > min(knee / _BELOW, top / _RUNG)
        if too_high and down < bottom and not any(size < bottom for size in self.missed):
            return down
        return None

    def _allowed(self, size: int) -> int:
        return min(max(size, self.smallest), self.largest)

    def _measure(self, size: int, lr: float, expected: float, seeds: range) -> list[Result]:
        """The winner on each seed that reaches the target."""
        winners = []
        for seed in seeds:
            for patience in _PATIENCE:
                steps = max(math.ceil(patience * expected), FIRST_STEPS)
                best = self._race(size, lr, expected, steps, seed)
                if steps_to_target(best):
                    winners.append(best)
                    lr = best.trial.lr
                    break
        return winners

    def _race(self, size: int, lr: float, expected: float, steps: int, seed: int) -> Result:
        every = evaluation_interval(expected)
        return self.racer.race(
            replace(self.template, batch_size=size, lr=lr, steps=steps, seed=seed, eval_every=every)
        )
