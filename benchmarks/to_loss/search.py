"""Tune a contender, and find how long a run it needs to reach a loss. Results are kept on disk."""

import json
import math
from functools import cache
from itertools import count
from statistics import mean

from benchmarks.to_loss.train import train
from benchmarks.to_loss.workloads import FOLDER, PROBLEMS

TRIALS = 12
TUNING_SEED, SEEDS = 0, (1, 2, 3)
LADDERS = {
    "beta1": (0.2, 0.5, 0.7, 0.8, 0.9, 0.95, 0.98),
    "beta2": (0.9, 0.95, 0.99, 0.999),
    "weight_decay": (0.0, 0.1, 0.3, 1.0),
}
FIRST = {"beta1": 0.9, "beta2": 0.99, "weight_decay": 0.1}
_RUNG, _LONGEST = math.sqrt(2), 2  # of run lengths, and the most rungs above AdamW's length
_RESULTS = FOLDER / "results.jsonl"


@cache
def _results():
    return dict(map(json.loads, _RESULTS.read_text().splitlines())) if _RESULTS.exists() else {}


def remembered(function, *arguments):
    """The call's result, which an interrupted benchmark will not have to compute again."""
    key = json.dumps([function.__name__, *arguments], sort_keys=True)
    if key not in _results():
        _results()[key] = result = function(*arguments)
        with _RESULTS.open("a") as file:
            print(json.dumps([key, result]), file=file)
    return _results()[key]


def tune(problem, contender, steps):
    """The best of `TRIALS` settings. One setting moves at a time, for as long as that helps."""
    losses = {}

    def loss(settings):
        key = tuple(settings.values())
        if key not in losses and len(losses) < TRIALS:
            losses[key] = remembered(train, problem, contender, settings, steps, TUNING_SEED)[
                "loss"
            ]
        return losses.get(key, math.inf)

    best = {"lr": PROBLEMS[problem].first_lr, **FIRST}
    for sweep in count():
        for name in best:
            for direction in -1, 1:
                while loss(best) > loss(moved := _moved(best, name, direction, sweep)):
                    best = moved
        if len(losses) == TRIALS:
            return best
    raise AssertionError


def _moved(settings, name, direction, sweep):
    """Each sweep moves the rate by finer steps."""
    if name == "lr":
        return settings | {name: float(f"{settings[name] * 2 ** (direction / 2**sweep):.6g}")}
    ladder = LADDERS[name]
    place = min(max(ladder.index(settings[name]) + direction, 0), len(ladder) - 1)
    return settings | {name: ladder[place]}


def mean_loss(problem, contender, settings, steps):
    return mean(remembered(train, problem, contender, settings, steps, s)["loss"] for s in SEEDS)


def steps_to_reach(goal, problem, contender, settings, first):
    """The length at which the mean loss is `goal`, read between two lengths. None if too long.

    Each length is a run of its own, with its own warm-up and decay.
    """

    def excess(rung):
        return mean_loss(problem, contender, settings, round(first * _RUNG**rung)) - goal

    rung = 0
    while excess(rung) > 0:
        rung += 1
        if round(first * _RUNG**rung) > round(PROBLEMS[problem].steps * _RUNG**_LONGEST):
            return None
    while excess(rung - 1) <= 0:
        rung -= 1
    return round(first * _RUNG ** (rung + excess(rung) / (excess(rung - 1) - excess(rung))))
