"""How soon each optimizer reaches the validation loss of torch's fused AdamW, all of them tuned.

It takes about half an hour on one thread. Results are kept in runs/time_to_loss, so it can be
interrupted; delete that folder to start afresh.
"""

import json
import random
import subprocess
import sys
from itertools import islice
from statistics import geometric_mean, mean, median
from time import perf_counter

import torch

from benchmarks.timing import table, target
from benchmarks.to_loss import search
from benchmarks.to_loss.train import CONTENDERS, run
from benchmarks.to_loss.workloads import HELD_OUT, PRETRAINED, PROBLEMS

BASELINE = "torch AdamW"
TURNS = 20


def entry(problem, contender):
    """Its tuned settings, and the steps that it needs or None."""
    steps = PROBLEMS[problem].steps
    baseline = search.tune(problem, BASELINE, steps)
    goal = search.mean_loss(problem, BASELINE, baseline, steps)
    if contender in (BASELINE, "AdamW"):  # one algorithm, so one search
        return baseline, steps
    if "Muon" in contender and problem not in PRETRAINED:  # nearer to the length that it needs
        steps //= 2
    settings = search.tune(problem, contender, steps)
    return settings, search.steps_to_reach(goal, problem, contender, settings, steps)


def timed_round(problem, entries, seed):
    """Run each contender as a script of its own, in a shuffled order."""
    results = {}
    for contender in random.Random(seed).sample(list(entries), len(entries)):
        arguments = json.dumps([problem, contender, *entries[contender], seed])
        command, start = [sys.executable, "-m", "benchmarks.to_loss.train"], perf_counter()
        output = subprocess.run([*command, arguments], check=True, capture_output=True).stdout
        results[contender] = json.loads(output) | {"script": perf_counter() - start}
    return results


def loops_in_turns(problem, entries):
    """The seconds of each training loop, as its steps times its median turn's time for a step.

    The runs advance together, so that a change in the machine's speed meets them all alike.
    """
    runs = {name: run(problem, name, *x, search.SEEDS[0]) for name, x in entries.items()}
    turns, shuffler = {name: [] for name in entries}, random.Random(0)
    for _ in range(TURNS):
        for name in shuffler.sample(list(entries), len(entries)):
            turns[name].append(mean(islice(runs[name], entries[name][1] // TURNS)))
    return {name: steps * median(turns[name]) for name, (_, steps) in entries.items()}


def race(problem):
    """Print the problem's table, and return each contender's times."""
    entries = {contender: entry(problem, contender) for contender in CONTENDERS}
    finishers = {contender: x for contender, x in entries.items() if x[1]}
    loops = search.remembered(loops_in_turns, problem, finishers)
    rounds = [search.remembered(timed_round, problem, finishers, seed) for seed in search.SEEDS]
    times = {
        name: {"loop": loops[name], "script": median(x[name]["script"] for x in rounds)}
        for name in finishers
    }
    rows = []
    for contender, (settings, steps) in entries.items():
        row = {"Optimizer": contender, **{key: f"{x:.2g}" for key, x in settings.items()}}
        row |= {"Steps": steps or "too many", "Losses": "", "loop": "", "script": ""}
        if steps:
            row["Losses"] = " ".join(f"{x[contender]['loss']:.3f}" for x in rounds)
            for key, seconds in times[contender].items():
                row[key] = f"{seconds:.2f} s, {times[BASELINE][key] / seconds:.2f}×"
        rows.append(row)
    table(problem + " (held out)" * (problem in HELD_OUT), rows)
    return times


def main():
    torch.set_num_threads(1)
    times = {problem: race(problem) for problem in PROBLEMS}
    from_scratch = [x for problem, x in times.items() if problem not in PRETRAINED]
    for peer in BASELINE, "torch Muon":
        for key in "loop", "script":
            ratios = [x[peer][key] / x["Muon"][key] for x in from_scratch]
            target(
                f"Muon against {peer}, from scratch, {key}", geometric_mean(ratios), at_least=1.5
            )
