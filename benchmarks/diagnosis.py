"""How often `nearone.diagnose` names a planted fault, and how often it warns of a healthy run."""

import tempfile
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

import nearone
from benchmarks.faults import Case, best_rate, cases, train
from benchmarks.timing import table, target
from benchmarks.tiny_models import DESIGN, HELD_OUT, LITTLE_NOISE
from nearone.record import RecordWriter

# The checks were designed on the first two of these. The others were kept out of the design.
SETS = {
    "Design": (DESIGN, (100, 101)),
    "Little noise": (LITTLE_NOISE, (100,)),
    "New seeds": (DESIGN, (300, 301)),
    "Little noise, new seed": (LITTLE_NOISE, (300,)),
    "New models": (HELD_OUT, (300, 301, 302, 303, 304)),
}
WRONG_RATES = ("rate too high", "rate too low")


def is_right(case, problem, diagnosis):
    """The kind is among the findings, with the step within 3 and the tensor where there is one."""
    if case.kind is None:
        return diagnosis.verdict == "healthy"
    return any(
        finding.kind == case.kind
        and (case.step is None or (finding.step and abs(finding.step - case.step) <= 3))
        and (not case.kind.endswith("layer") or problem.layer in finding.tensors)
        for finding in diagnosis.findings
    )


def outcomes(problem, case, rates, seed, healthy):
    """Whether one run passed each test that applies to it.

    `healthy` has the final losses of this seed's healthy runs, which come first and fill it.
    """
    with tempfile.TemporaryDirectory() as folder:
        final, alarm = train(problem, case, rates, seed, Path(folder, "run"))
        diagnosis = nearone.diagnose(Path(folder, "run"))
    right = is_right(case, problem, diagnosis)
    if case.kind is None:
        healthy[case] = final
        return right, {"warned": not right, "false alarm": alarm is not None}
    passed = {"named": right, "first": right and diagnosis.findings[0].kind == case.kind}
    passed["worse"] = final > healthy[Case(schedule=case.schedule, tuned_for=case.tuned_for)]
    if passed["worse"]:
        passed["named if worse"] = right
    if case.kind in ("non-finite", "diverged"):
        passed["alarm"] = alarm is not None and 0 <= alarm - case.step <= 50
    if case.kind in WRONG_RATES:
        passed["rate"] = right
        if passed["worse"]:
            passed["rate if worse"] = right
        if right:
            advised = replace(case, rate=case.rate * (diagnosis.action.factor or 1))
            passed["helped"] = train(problem, advised, rates, seed).loss < final
    return right, passed


def evaluate(problems, seeds, rates):
    by_case, by_test, wrong = defaultdict(list), defaultdict(list), Counter()
    harmless = Counter()
    for (index, (model, problem)), seed in product(enumerate(problems.items()), seeds):
        healthy = {}
        for name, case in cases(10 * seed + index).items():
            if model in LITTLE_NOISE and case.kind not in (None, *WRONG_RATES):
                continue
            right, passed = outcomes(problem, case, rates[model], seed, healthy)
            by_case[name].append(right)
            wrong[f"{model}: {name}"] += not right
            harmless[name] += not passed.get("worse", True)
            for test, value in passed.items():
                by_test[test].append(value)
    return by_case, by_test, wrong, harmless


def long_run_seconds(steps=10**6):
    rng, step = np.random.default_rng(0), np.arange(1, steps + 1)
    columns = {"step": step, "lr/0": np.full(steps, 1e-3)}
    for name in ("gradient_norm", "update_norm", "gradient_from_start"):
        columns[name] = rng.lognormal(0, 0.1, steps)
    with tempfile.TemporaryDirectory() as folder:
        writer = RecordWriter.create(folder, {}, "long")
        writer.write_steps(columns)
        writer.write_logs("loss", step, 1 + 9 * step**-0.3 + rng.normal(0, 0.1, steps))
        writer.close()
        run = nearone.load_run(folder)
    start = perf_counter()
    nearone.diagnose(run)
    return perf_counter() - start


def count(values):
    return f"{sum(values)} of {len(values)}"


def tally(counts):
    return "; ".join(f"{name} ({count})" for name, count in (+counts).items()) or "none"


def show(results):
    rows = [
        {"Run": case} | {name: count(by_case[case]) for name, (by_case, *_) in results.items()}
        for case in cases(0)
    ]
    table("Runs diagnosed rightly", rows)
    for name, (_, tests, wrong, harmless) in results.items():
        print(f"\n{name}. Wrong: {tally(wrong)}")
        print(f"Planted faults that ended no worse than the healthy run: {tally(harmless)}")
        for test, what, limit in (
            ("named", "faults named", {"at_least": 0.9}),
            ("named if worse", "the same, of those that ended worse", {"at_least": 0.9}),
            ("warned", "healthy runs with a warning", {"at_most": 0.05}),
            ("rate", "rates 20 times off that are named", {"at_least": 0.9}),
            ("rate if worse", "the same, of those that ended worse", {"at_least": 0.9}),
            ("helped", "named rates whose advice lowers the loss", {"at_least": 0.9}),
            ("alarm", "broken runs warned of within 50 steps", {"at_least": 0.9}),
            ("false alarm", "healthy runs warned of while training", {"at_most": 0.05}),
        ):
            if tests[test]:
                target(f"{what}, {count(tests[test])}", np.mean(tests[test]), **limit)
        print(f"- faults that are the first finding: {count(tests['first'])}")


def main():
    torch.set_num_threads(1)
    problems = DESIGN | LITTLE_NOISE | HELD_OUT
    rates = {
        name: {schedule: best_rate(problem, schedule) for schedule in ("cosine", "constant")}
        for name, problem in problems.items()
    }
    table("The best rates", [{"Model": name} | best for name, best in rates.items()])
    show({name: evaluate(*each, rates) for name, each in SETS.items()})
    print()
    target("seconds to diagnose a million steps", long_run_seconds(), at_most=1)
