"""Time a million-step record: appending it, opening it and rendering its report.

Run as `python -m benchmarks.record`. The record is synthetic, and as costly as a monitor makes one:
appended a step at a time, at the full level, with 200 layers in each of its 2000 windows.
"""

import argparse
import json
import re
import statistics
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

from nearone.record import RecordWriter, load_run
from nearone.report import write_html
from nearone.report.packing import unpack

WINDOW, LAYERS, BATCH = 500, 200, 100
SPIKE = 12345.0
INFO = {"optimizer": "AdamW", "level": "full", "window": WINDOW, "weights": 10**8}
COLUMNS = [
    *("time", "lr/0", "beta1/0", "beta2/0", "lr/1", "beta1/1", "beta2/1"),
    *("gradient_norm", "momentum_norm", "update_norm", "max_gradient_square", "min_v"),
    *("step_term", "gradient_from_start", "momentum_from_start"),
]
BOUNDS = [*(f"theorem 3.{n}" for n in range(1, 7)), "general", "lean", "sharp", "cauchy-schwarz"]
random = np.random.default_rng(0)


def step_columns(first, count):
    values = random.random((len(COLUMNS), count))
    return {"step": np.arange(first, first + count), **dict(zip(COLUMNS, values, strict=True))}


def numbers(*names):
    return dict(zip(names, random.random(len(names)).tolist(), strict=True))


def window(first, last):
    norms = ("weight_norm", "gradient_norm", "update_norm", "moved")
    layers = {norm: random.random(LAYERS).tolist() for norm in norms}
    bounds = [
        {"name": name, "measure": measure, "status": "holds on this run", "steps": [1, last]}
        | numbers("value", "measured")
        | {"terms": numbers("C1", "C2", "C3", "C4")}
        for name in BOUNDS
        for measure in ("gradient", "momentum")
    ]
    return {
        **{"first_step": first, "step": last, "whole": True, "phase": "noise"},
        **numbers("gradient_measure", "momentum_measure", "standard_error", "cooldown_gain"),
        "cooldown_status": "an estimate",
        "layers": {"name": [f"blocks.{n}.attention.weight" for n in range(LAYERS)], **layers},
        "run": {
            **numbers("gradient_measure", "momentum_measure"),
            "steps": last,
            "split": numbers("progress", "drift", "step", "lag"),
            "constants": numbers("D", "D_tilde", "B", "M", "v_min", "d"),
            "bounds": bounds,
        },
    }


def write_step_by_step(folder, steps):
    with closing(RecordWriter.create(folder, INFO, "benchmark")) as writer:
        for step in range(1, steps + 1):
            writer.write_steps(step_columns(step, 1))
            writer.write_logs("loss", [step], [SPIKE if step == steps // 3 else random.random()])
            if step % WINDOW == 0:
                writer.write_window(window(step - WINDOW + 1, step))


def timed(action, *arguments):
    start = time.perf_counter()
    result = action(*arguments)
    return time.perf_counter() - start, result


def seconds_to_append_a_batch(folder):
    with closing(RecordWriter.create(folder, INFO, "benchmark")) as writer:

        def append(columns):
            writer.write_steps(columns)
            writer.write_logs("loss", columns["step"], columns["time"])

        batches = (step_columns(1 + index * BATCH, BATCH) for index in range(1000))
        return statistics.median(timed(append, batch)[0] for batch in batches)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000, help="the targets are for 1000000")
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        appending = seconds_to_append_a_batch(folder / "batches")
        write_step_by_step(folder / "run", steps)
        opening, run = timed(load_run, folder / "run")
        rendering, _ = timed(write_html, [run], folder / "report.html")
        page = (folder / "report.html").read_bytes()
    print(f"{steps:,} steps appended one at a time, {LAYERS} layers")
    for name, value, target, unit in [
        (f"append {BATCH} steps and losses", appending * 1e3, 0.3, "ms"),
        ("open", opening, 2, "s"),
        ("render", rendering, 10, "s"),
        ("page size", len(page) / 1e6, 10, "MB"),
    ]:
        verdict = "met" if value < target else "MISSED"
        print(f"{name:28}{value:7.3f} {unit:3} target under {target} {unit}: {verdict}")
    loss = json.loads(re.search(rb'application/json">(.*?)</script>', page)[1])["data"][0]
    drawn = unpack(loss["packed"]["y"]) if "packed" in loss else loss["y"]
    print(f"a one-step spike is on the page: {'yes' if SPIKE in drawn else 'NO'}")


if __name__ == "__main__":
    main()
