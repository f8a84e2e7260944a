"""Which batch sizes to measure: one that reaches the target, then more around the knee."""

import math
from dataclasses import dataclass, field, replace
from statistics import geometric_mean

from nearone.trials import Result, Trial
from nearone.tuning.batch_size.fit import Knee, fit_knee
from nearone.tuning.batch_size.rate import (
    RateTuner,
    evaluation_interval,
    lowest_loss,
    steps_to_target,
)

FIRST_STEPS = 32
_FIRST_BATCH = 4
# The first runs are long, with small batches: below the knee those need no more samples in all.
_STEPS_OVER_BATCH = 16
_SIZE_RATIO = 4  # the widest ratio of neighbouring sizes
# Sizes go to these factors above and below the knee. Only those above it cost more samples.
_ABOVE, _BELOW = 2, 3
_PATIENCE = (2, 8)  # the step limit as a multiple of the expected steps: first try, and retry


@dataclass
class Search:
    """The state of one search. `template` has the trials' common settings and the most steps."""

    tuner: RateTuner
    template: Trial
    smallest: int
    largest: int
    repeats: int
    # By batch size, the best result of each seed that reached the target.
    reached: dict[int, list[Result]] = field(default_factory=dict)
    missed: list[int] = field(default_factory=list)

    def reach_target(self) -> Result:
        """Double the steps and the batch each round, until some rate reaches the target."""
        lr, steps = self.template.optimizer_default("lr"), FIRST_STEPS
        while True:
            size = self._allowed(max(steps // _STEPS_OVER_BATCH, _FIRST_BATCH))
            best = self._tune(size, lr, steps / 2, steps, self.template.seed)
            if best.status == "reached" or not best.steps or steps >= self.template.steps:
                return best
            if lowest_loss(best) < best.curve[0][1]:  # else no rate helped, and none is best
                lr = best.trial.lr
            steps = min(2 * steps, self.template.steps)

    def add_sizes(self, first: Result) -> None:
        """Starting from `first`, measure more sizes until they lie on both sides of the knee."""
        size = first.trial.batch_size
        self.reached[size] = [first]
        self.reached[size] += self._measure(size, first.trial.lr, self.steps(size), self._seeds[1:])
        while next_size := self._next_size():
            size, knee = next_size, self._working_knee()
            near = min(self.reached, key=lambda known: abs(math.log(known / size)))
            ratio = knee.steps(size) / knee.steps(near)
            # Adam's best rate rises as the root of the batch, and levels off as the steps do.
            lr = self.rate(near) / math.sqrt(ratio)
            if reached := self._measure(size, lr, self.steps(near) * ratio, self._seeds):
                self.reached[size] = reached
            else:
                self.missed.append(size)

    def steps(self, size: int) -> float:
        return geometric_mean(self._steps_by_seed(size))

    def rate(self, size: int) -> float:
        return geometric_mean(result.trial.lr for result in self.reached[size])

    def fit(self) -> Knee | None:
        if len(self.reached) < 2:
            return None
        return fit_knee((size, k) for size in self.reached for k in self._steps_by_seed(size))

    @property
    def _seeds(self) -> range:
        return range(self.template.seed, self.template.seed + self.repeats)

    def _steps_by_seed(self, size: int) -> list[float]:
        return list(filter(None, map(steps_to_target, self.reached[size])))

    def _working_knee(self) -> Knee:
        """The fit, or while there is only one size, a guess that the knee lies above it."""
        size = min(self.reached)
        guess = Knee(_SIZE_RATIO * size, 0, math.inf, self.steps(size) / (1 + _SIZE_RATIO))
        return self.fit() or guess

    def _next_size(self) -> int | None:
        bottom, top, knee = min(self.reached), max(self.reached), self._working_knee().value
        up = self._allowed(top * (2 if 2 * top >= _ABOVE * knee else _SIZE_RATIO))
        if top < _ABOVE * knee and up > top and not any(size > top for size in self.missed):
            return up
        down = self._allowed(bottom // _SIZE_RATIO)
        too_high = bottom > min(knee / _BELOW, top / _SIZE_RATIO)
        if too_high and down < bottom and not any(size < bottom for size in self.missed):
            return down
        return None

    def _allowed(self, size: int) -> int:
        return min(max(size, self.smallest), self.largest)

    def _measure(self, size: int, lr: float, expected: float, seeds: range) -> list[Result]:
        """The result at the best rate, for each seed that reaches the target."""
        reached = []
        for seed in seeds:
            for patience in _PATIENCE:
                steps = max(math.ceil(patience * expected), FIRST_STEPS)
                best = self._tune(size, lr, expected, steps, seed)
                if steps_to_target(best):
                    reached.append(best)
                    lr = best.trial.lr
                    break
        return reached

    def _tune(self, size: int, lr: float, expected: float, steps: int, seed: int) -> Result:
        every = evaluation_interval(expected)
        return self.tuner.tune(
            replace(self.template, batch_size=size, lr=lr, steps=steps, seed=seed, eval_every=every)
        )
