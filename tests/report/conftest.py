"""Synthetic records with everything that a monitor writes."""

import math
from contextlib import closing

import numpy as np
import pytest

from nearone.record import RecordWriter, load_run
from nearone.trials import Trial
from nearone.tuning.advice import Advice

LAYERS = ("embedding.weight", "block.attention.weight", "block.mlp.weight", "head.weight")


def bound(name, measure, value, last, status="holds on this run", measured=0.5):
    terms = {} if value is None else {"minor": value / 4, f"{name} major": 3 * value / 4}
    described = {"name": name, "measure": measure, "status": status, "steps": [1, last]}
    return described | {"value": value, "measured": measured, "terms": terms}


def whole_run(last):
    bounds = [
        each
        for measure in ("momentum", "gradient")
        for each in (
            bound("theorem 3.1", measure, None, last, "needs Condition (1.9)"),
            bound("general", measure, math.inf, last, "v* is zero"),
            bound("lean", measure, 4e7 / last, last),
            bound("sharp", measure, 0.75, last),
            bound("cauchy-schwarz", measure, 60.0, last),
        )
    ]
    return {
        "steps": last,
        "gradient_measure": 0.5,
        "momentum_measure": 0.4,
        "split": {"progress": 0.3, "drift": -0.1, "step": 0.2, "lag": 0.1},
        "constants": {"D": 9.0, "D_tilde": 0.4, "B": 6.0, "M": 0.2, "v_min": 0.0, "d": 12345},
        "bounds": bounds,
    }


def window_of(first, last, length, steps, layers, random):
    late = last > steps / 2
    norms = ("weight_norm", "gradient_norm", "update_norm", "moved")
    return {
        "first_step": first,
        "step": last,
        "whole": last - first + 1 == length,
        "gradient_measure": 0.05 if late else -1 / last**0.3,
        "momentum_measure": 0.01 if late else -1.2 / last**0.3,
        "standard_error": 0.01,
        "phase": "noise" if late else "descending",
        "cooldown_gain": 0.025 if late else None,
        "cooldown_status": "an estimate" if late else "the run is still descending",
        "layers": {"name": list(layers)}
        | {norm: random.uniform(1, 3, len(layers)).tolist() for norm in norms},
    }


@pytest.fixture
def make_run(tmp_path):
    """Record and load a run; `edit(logs, windows)` may change those before they are written."""

    def make(
        name="run",
        steps=1000,
        level="full",
        window=100,
        layers=LAYERS,
        events=(),
        edit=None,
        edit_columns=None,
        **info,
    ):
        random = np.random.default_rng(steps)
        step = np.arange(1, steps + 1)
        rate = 1e-3 * np.minimum(step / 50, 1)
        columns = {"step": step, "time": step / 100, "lr/0": rate, "lr/1": rate / 2}
        for group in (0, 1):
            columns[f"beta1/{group}"] = np.full(steps, 0.9)
            columns[f"beta2/{group}"] = np.full(steps, 0.999)
        for norm in ("gradient_norm", "momentum_norm", "update_norm", "step_term"):
            columns[norm] = random.lognormal(0, 0.2, steps) / np.sqrt(step)
        columns |= {"max_gradient_square": columns["gradient_norm"] ** 2, "min_v": np.zeros(steps)}
        logs = {"loss": (step, 0.3 + 4 / step**0.4 + random.normal(0, 0.04, steps))}
        windows = [
            window_of(first, min(first + window - 1, steps), window, steps, layers, random)
            for first in range(1, steps + 1, window)
        ]
        if level == "full":
            windows = [each | {"run": whole_run(each["step"])} for each in windows]
        if edit:
            edit(logs, windows)
        if edit_columns:
            edit_columns(columns)
        info = {"optimizer": "AdamW", "level": level, "window": window, "weights": 12345} | info
        with closing(RecordWriter.create(tmp_path / name, info, "id")) as writer:
            writer.write_steps(columns)
            for log_name, (logged_steps, values) in logs.items():
                writer.write_logs(log_name, logged_steps, values)
            for each in windows:
                writer.write_window(each)
            for event in events:
                writer.write_event(event)
        return load_run(tmp_path / name)

    return make


@pytest.fixture
def advice():
    trial = Trial(lr=0.003, steps=1000, batch_size=16, warmup=50, schedule="linear")
    return Advice(trial, 0.001, 0.01, "high", ("A <b>note</b>.",), "validation", 8000, ())
