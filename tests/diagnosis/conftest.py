import itertools

import numpy as np
import pytest

import nearone
from nearone.record import RecordWriter


@pytest.fixture
def record(tmp_path):
    """Writes the record of a healthy run, but for what is given. None leaves a column out.

    A column or a logged value is a function of the steps and of its healthy values.
    """
    numbers = itertools.count()

    def write(steps=1000, *, start=1, events=(), windows=(), info=None, logs=None, **changes):
        rng, step = np.random.default_rng(0), np.arange(start, start + steps)
        healthy = {
            "step": step,
            "lr/0": np.full(steps, 1e-3),
            "gradient_norm": rng.lognormal(0, 0.1, steps),
            "update_norm": rng.lognormal(-3, 0.1, steps),
            "gradient_from_start": rng.normal(0.1, 0.05, steps),
            "loss": 1 + 3 * step**-0.3 + rng.normal(0, 0.03, steps),
        }
        columns = dict(healthy)
        for name, change in changes.items():
            name = name.replace("lr", "lr/0")
            usual = healthy.get(name, healthy["gradient_norm"]).copy()
            columns[name] = change and change(step, usual) + np.zeros(steps)
        logs = {"loss": columns.pop("loss")} | {k: f(step) for k, f in (logs or {}).items()}
        path = tmp_path / str(next(numbers))
        writer = RecordWriter.create(path, info or {"window": 500}, "run")
        writer.write_steps({name: x for name, x in columns.items() if x is not None})
        for name, values in logs.items():
            if values is not None:  # a masked value is not logged, where a NaN is
                kept = ~np.ma.getmaskarray(values)
                writer.write_logs(name, step[kept], np.asarray(values)[kept])
        for event in events:
            writer.write_event(event)
        for window in windows:
            writer.write_window(window)
        writer.close()
        return nearone.load_run(path)

    return write
