"""What is written is what is read."""

import math
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from nearone.record import RecordWriter, load_run

NAN = math.nan


@pytest.fixture
def writer(tmp_path):
    with closing(RecordWriter.create(tmp_path, {"optimizer": "Adam"}, "id")) as writer:
        yield writer


def test_a_run_without_steps_opens(writer, tmp_path):
    writer.write_steps({"step": np.array([])})
    writer.write_logs("loss", [], [])
    run = load_run(tmp_path)
    assert (run.name, run.info) == (tmp_path.name, {"optimizer": "Adam"})
    assert pd.DataFrame(run.steps).empty
    assert run.windows == run.events == run.logged == run.superseded == []


def test_values_are_exact_and_visible_before_closing(writer, tmp_path):
    values = np.random.default_rng(0).standard_normal(10_000)
    values[:5] = NAN, math.inf, -math.inf, -0.0, 5e-324
    writer.write_steps({"step": np.arange(1, 10_001), "x": values})
    steps = load_run(tmp_path).steps
    assert steps["x"].tobytes() == values.tobytes()
    assert steps["step"].dtype == np.int64


def test_columns_may_come_go_and_change_order(writer, tmp_path):
    writer.write_steps({"step": [1], "a": [10]})
    writer.write_steps({"step": [2], "a": [20], "b": [21]})
    writer.write_steps({"a": [30], "step": [3]})
    expected = pd.DataFrame({"step": [1, 2, 3], "a": [10.0, 20, 30], "b": [NAN, 21, NAN]})
    pd.testing.assert_frame_equal(pd.DataFrame(load_run(tmp_path).steps), expected)


def test_logs_join_their_rows_and_the_last_value_wins(writer, tmp_path):
    writer.write_logs("loss", [3, 1, 3], [0.1, 0.2, 0.3])
    writer.write_steps({"step": [1, 2, 3]})
    writer.write_logs("loss", [1, 4], [0.5, 9.0])
    assert_array_equal(load_run(tmp_path).steps["loss"], [0.5, NAN, 0.3])
    writer.write_steps({"step": [4]})
    assert load_run(tmp_path).steps["loss"][3] == 9.0


def test_any_name_can_be_logged_without_hiding_a_column(writer, tmp_path):
    writer.write_steps({"step": [1], "time": [0.5]})
    for value, name in enumerate(["time", "step", "../a\n\0β\ud800", ""]):
        writer.write_logs(name, [1], [value])
    run = load_run(tmp_path)
    assert run.logged == ["logged/time", "logged/step", "../a\n\0β\ud800", ""]
    assert [column[0] for column in run.steps.values()] == [1, 0.5, 0, 1, 2, 3]


def test_a_window_replaces_the_one_with_its_first_step(writer, tmp_path):
    writer.write_window({"first_step": 1, "step": 2})
    writer.write_window({"first_step": 1, "step": np.int64(4), "x": np.array([math.inf, NAN])})
    writer.write_window({"first_step": 5, "step": 8, "x": None})
    first, second = load_run(tmp_path).windows
    assert first["step"] == 4
    assert_array_equal(first["x"], [math.inf, NAN])
    assert second == {"first_step": 5, "step": 8, "x": None}


def test_wrong_calls_raise_and_leave_the_record_intact(writer, tmp_path):
    writer.write_steps({"step": [1, 2]})
    for steps in ([2], [4, 3]):
        with pytest.raises(ValueError, match="must increase"):
            writer.write_steps({"step": steps})
    with pytest.raises(ValueError, match="shape"):
        writer.write_steps({"step": [3, 4], "x": [1.0]})
    with pytest.raises(TypeError, match="JSON-like"):
        writer.write_event({"step": 2, "x": object()})
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.write_steps({"step": [3]})
    assert_array_equal(load_run(tmp_path).steps["step"], [1, 2])


def test_the_committed_format_1_record_still_opens():
    run = load_run(Path(__file__).parent / "format_1")
    assert run.info == {"optimizer": "AdamW", "level": "basic", "window": 2}
    expected = {
        "step": [1, 2, 3, 4],
        "lr/0": [0.1, 0.2, 0.3, 0.4],
        "lr/1": [NAN, NAN, NAN, 0.5],
        "loss": [2.0, NAN, -math.inf, 1.0],
    }
    pd.testing.assert_frame_equal(pd.DataFrame(run.steps), pd.DataFrame(expected))
    assert run.windows == [{"first_step": 1, "step": 2, "gradient_measure": math.inf}]
    assert run.events == [{"step": 4, "kind": "skipped step", "tensor": None}]
    assert_array_equal(run.superseded[0].steps["lr/0"], [9.0])


def test_the_record_needs_neither_torch_nor_a_plotting_library():
    # The package's own __init__ is skipped: what it imports is not the record's doing.
    program = """
import importlib.util, sys
sys.modules["nearone"] = importlib.util.module_from_spec(importlib.util.find_spec("nearone"))
import nearone.record, nearone.report
assert not {"torch", "plotly", "pandas", "jinja2"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
