"""How often `nearone.diagnose` names a planted fault, and how often it warns of a healthy run."""

import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

import nearone
from benchmarks.faults import best_rate, cases, train
from benchmarks.timing import table, target
from benchmarks.tiny_models import DESIGN, HELD_OUT
from nearone.breakage import BreakageDetector
from nearone.record import RecordWriter

# The thresholds were set on the first of these. The other two were kept out of the design.
SETS = {
    "Design": (DESIGN, (100, 101)),
    "New seeds": (DESIGN, (200, 201)),
    "New models": (HELD_OUT, (200, 201, 202, 203, 204)),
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


def first_alarm(run):
    """The step at which a detector that gets ten steps at a time first calls the run broken."""
    detector, steps = BreakageDetector(), run.steps["step"]
    losses = run.steps.get("loss", np.full(len(steps), np.nan))
    for start in range(0, len(steps), 10):
        rows = np.arange(start, min(start + 10, len(steps)))
        detector.add_gradient_norms(steps[rows], run.steps["gradient_norm"][rows])
        logged = rows[~np.isnan(losses[rows])]
        detector.add_losses(steps[logged], losses[logged])
        if detector.breakage:
            return steps[rows[-1]]
    return None


def outcomes(problem, case, rate, seed):
    """Whether the diagnosis of one run passed each test that applies to it."""
    with tempfile.TemporaryDirectory() as folder:
        final = train(problem, case, rate, seed, Path(folder, "run"))
        run = nearone.load_run(Path(folder, "run"))
    diagnosis, alarm = nearone.diagnose(run), first_alarm(run)
    right = is_right(case, problem, diagnosis)
    if case.kind is None:
        return right, {"warned": not right, "false alarm": alarm is not None}
    passed = {"named": right, "first": right and diagnosis.findings[0].kind == case.kind}
    if case.kind in ("non-finite", "diverged"):
        passed["alarm"] = alarm is not None and 0 <= alarm - case.step <= 50
    if case.kind in WRONG_RATES:
        passed["rate"] = right
        if right:
            advised = replace(case, rate=case.rate * (diagnosis.action.factor or 1))
            passed["helped"] = train(problem, advised, rate, seed) < final
    return right, passed


def evaluate(problems, seeds, rates):
    by_case, by_test, wrong = defaultdict(list), defaultdict(list), defaultdict(int)
    for index, (model, problem) in enumerate(problems.items()):
        for seed in seeds:
            for name, case in cases(10 * seed + index).items():
                right, passed = outcomes(problem, case, rates[model], seed)
                by_case[name].append(right)
                wrong[f"{model}: {name}"] += not right
                for test, value in passed.items():
                    by_test[test].append(value)
    return by_case, by_test, [f"{name} ({count})" for name, count in wrong.items() if count]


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


def main():
    torch.set_num_threads(1)
    rates = {name: best_rate(problem) for name, problem in (DESIGN | HELD_OUT).items()}
    table("The best rates", [{name: f"{rate:g}" for name, rate in rates.items()}])
    results = {name: evaluate(*each, rates) for name, each in SETS.items()}
    rows = [
        {"Run": case} | {name: count(by_case[case]) for name, (by_case, *_) in results.items()}
        for case in cases(0)
    ]
    table("Runs diagnosed rightly", rows)
    for name, (_, tests, wrong) in results.items():
        print(f"\n{name}. Wrong: {'; '.join(wrong) or 'none'}")
        for test, what, limit in (
            ("named", "faults named", {"at_least": 0.9}),
            ("warned", "healthy runs with a warning", {"at_most": 0.05}),
            ("rate", "rates 20 times off that are named", {"at_least": 0.9}),
            ("helped", "of those, the advice lowers the loss", {"at_least": 0.9}),
            ("alarm", "broken runs noticed within 50 steps", {"at_least": 0.9}),
            ("false alarm", "healthy runs ever called broken", {"at_most": 0.05}),
        ):
            target(f"{what}, {count(tests[test])}", np.mean(tests[test]), **limit)
        print(f"- faults that are the first finding: {count(tests['first'])}")
    print()
    target("seconds to diagnose a million steps", long_run_seconds(), at_most=1)
