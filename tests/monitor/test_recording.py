import copy
import errno
import gc
import io
import math
import os
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
import weakref
from unittest import mock

import numpy as np
import pytest
import torch
from support.pairs import assert_same, parameters, parameters_of, set_gradients, snapshot, train
from support.trajectory import Trajectory
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

import nearone
from nearone.engine.routes import Routes
from nearone.monitor.state import MonitorState
from nearone.report import summary


def test_settings_logs_and_layers_are_recorded(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
    groups = [
        {"params": []},
        {"params": model[0].parameters(), "lr_power": 0.5},
        {"params": model[1].parameters(), "betas": (0.5, 0.75)},
    ]
    optimizer = nearone.Adam(groups, lr=0.1)
    with nearone.Monitor(optimizer, tmp_path / "run", model=model, window=4) as monitor:
        monitor.log(loss=9.0)
        for step in range(1, 7):
            set_gradients(parameters_of(optimizer), step)
            model[0].bias.grad.zero_()
            optimizer.step()
            monitor.log(loss=torch.tensor(1 / step, requires_grad=True))
            if step == 5:
                monitor.state_dict()  # writes the step's row, so this log comes after it
                monitor.log(validation=np.float32(0.5))
    run = nearone.load_run(tmp_path / "run")
    steps = np.arange(1, 7)
    np.testing.assert_array_equal(run.steps["step"], steps)
    np.testing.assert_allclose(run.steps["loss"], 1 / steps, rtol=1e-7)
    np.testing.assert_array_equal(run.steps["validation"], [np.nan] * 4 + [0.5, np.nan])
    np.testing.assert_allclose(run.steps["lr/1"], 0.1 / np.maximum(steps - 1, 1) ** 0.5)
    assert np.isnan(run.steps["lr/0"]).all()
    assert (run.steps["beta1/2"][0], run.steps["beta2/2"][0]) == (0.5, 0.75)
    assert (run.steps["min_v"] == 0).all()
    assert [(w["step"], w["whole"]) for w in run.windows] == [(4, True), (6, False)]
    layers = run.windows[-1]["layers"]
    assert layers["name"] == ["0.weight", "0.bias", "1.weight", "1.bias"]
    assert [norm == 0 for norm in layers["gradient_norm"]] == [False, True, False, False]
    assert layers["weight_norm"] == pytest.approx([p.norm().item() for p in model.parameters()])


def test_window_figures_equal_brute_force(tmp_path):
    optimizer = nearone.Adam(parameters([(5,), (9,)], torch.float64), lr=0.1)
    with nearone.Monitor(optimizer, tmp_path, level="full", window=10) as monitor:
        path = Trajectory(optimizer).run(20)
    window = nearone.load_run(tmp_path).windows[1]
    z = path.summands("gradient", [path.before[10]])[10:]
    assert window["gradient_measure"] == pytest.approx(z.mean().item())
    assert window["standard_error"] == pytest.approx(z.std(correction=0).item() / math.sqrt(10))
    assert window["momentum_measure"] == pytest.approx(
        path.measure("momentum", [path.before[10]], (11, 20))
    )
    delta = (path.after - path.before)[10:, :5]
    expected = {
        "gradient_norm": path.gradient[10:, :5].square().sum(dim=1).mean().sqrt(),
        "update_norm": delta.square().sum(dim=1).mean().sqrt(),
        "moved": delta.sum(dim=0).norm(),
    }
    for name, value in expected.items():
        assert window["layers"][name][0] == pytest.approx(value.item())
    assert window["run"]["gradient_measure"] == pytest.approx(path.measure("gradient"))
    sharp = [b["value"] for b in window["run"]["bounds"] if b["name"] == "sharp"]
    assert sharp == pytest.approx([b.value for b in monitor.bounds() if b.name == "sharp"])
    step_terms = -0.5 * (path.momentum * (path.after - path.before)).sum(dim=1)
    assert nearone.load_run(tmp_path).steps["step_term"] == pytest.approx(step_terms.numpy())


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_first_non_finite_gradient_is_flagged_and_training_is_not_altered(bad, tmp_path, backend):
    def go(optimizer):
        for step in range(1, 9):
            set_gradients(params := parameters_of(optimizer), step)
            params[0].grad[0, 0] = 1e30  # its square overflows, but it is finite
            if step in (3, 5):
                params[step // 2].grad.view(-1)[2] = bad
            optimizer.step()

    plain, watched = (nearone.Adam(zip("abc", parameters(), strict=True)) for _ in range(2))
    go(plain)
    monitor = nearone.Monitor(watched, tmp_path, level="full", window=4)
    with pytest.warns(RuntimeWarning, match="gradient of b was not finite at step 3"):
        go(watched)
    monitor.close()
    assert monitor.first_non_finite == (3, "b")
    assert_same(snapshot(watched), snapshot(plain))
    run = nearone.load_run(tmp_path)
    (event,) = run.events
    layers = event.pop("layers")
    assert event == {"step": 3, "kind": "non-finite gradient", "tensor": "b"}
    assert (layers["name"], np.isfinite(layers["gradient_norm"]).tolist()) == (
        ["a", "b", "c"],
        [True, False, True],
    )
    assert run.windows[-1]["phase"] == "non-finite"
    assert monitor.cooldown_gain() is None
    assert all(bound.value is None for bound in monitor.bounds())


class Job:
    def __init__(self, path, level="full", checkpoint=None):
        self.model = torch.nn.ParameterList(parameters())
        settings = nearone.theorem_settings("3.3")
        self.optimizer = nearone.Adam(self.model.parameters(), lr=0.05, **settings)
        self.monitor = nearone.Monitor(self.optimizer, path, level=level, window=6)
        self.parts = self.monitor, self.optimizer, self.model
        if checkpoint:
            saved = torch.load(io.BytesIO(checkpoint), weights_only=True)
            for part, state in zip(self.parts, saved, strict=True):
                part.load_state_dict(state)

    def train(self, seeds):
        for seed in seeds:
            train(self.optimizer, [seed])
            self.monitor.log(loss=seed)
        return self

    def checkpoint(self):
        torch.save([part.state_dict() for part in self.parts], file := io.BytesIO())
        return file.getvalue()


def assert_close_throughout(actual, expected):
    if isinstance(expected, dict | list):
        assert len(actual) == len(expected)
        for key in expected if isinstance(expected, dict) else range(len(expected)):
            assert_close_throughout(actual[key], expected[key])
    elif not isinstance(expected, float | np.ndarray):
        assert actual == expected
    else:
        assert actual == pytest.approx(expected, rel=1e-12, nan_ok=True)


@pytest.mark.parametrize("level", ["basic", "full"])
@pytest.mark.parametrize("saved_at", [0, 1, 6, 8])
def test_resumed_run_equals_the_unbroken_one(tmp_path, level, saved_at):
    Job(tmp_path / "unbroken", level).train(range(20)).monitor.close()

    broken = Job(tmp_path / "resumed", level).train(range(saved_at))
    checkpoint = broken.checkpoint()
    broken.train(range(100, 107)).monitor.close()
    Job(tmp_path / "resumed", level, checkpoint).train(range(saved_at, 20)).monitor.close()

    unbroken, resumed = (nearone.load_run(tmp_path / name) for name in ("unbroken", "resumed"))
    assert (np.diff(resumed.steps.pop("time")) >= 0).all()
    del unbroken.steps["time"]
    assert_close_throughout(dict(resumed.steps), dict(unbroken.steps))
    assert_close_throughout(list(resumed.windows), list(unbroken.windows))
    assert resumed.superseded[0].steps["loss"].tolist() == list(range(100, 107))


def test_rolling_back_a_live_monitor(tmp_path):
    job = Job(tmp_path).train(range(4))
    saved = copy.deepcopy([part.state_dict() for part in job.parts])
    job.train(range(100, 109))
    for part, state in zip(job.parts, saved, strict=True):
        part.load_state_dict(state)
    job.train(range(4, 9)).monitor.close()
    assert nearone.load_run(tmp_path).steps["loss"].tolist() == list(range(9))
    expected = Job(None).train(range(9)).monitor.measure("gradient")
    assert job.monitor.measure("gradient") == pytest.approx(expected, rel=1e-12)


def test_checkpoints_that_do_not_fit_are_refused():
    saved = Job(None).train(range(2)).monitor.state_dict()
    with pytest.raises(ValueError, match="level='full' and window=6"):
        Job(None, "basic").monitor.load_state_dict(saved)
    other = nearone.Monitor(nearone.Adam(parameters([(2,)] * 3)), level="full", window=6)
    with pytest.raises(ValueError, match="checkpoint of this model"):
        other.load_state_dict(saved)
    with pytest.raises(ValueError, match="not a Monitor's state"):
        other.load_state_dict({"state": {}})
    with pytest.raises(ValueError, match="damaged: its text is not JSON"):
        other.load_state_dict(saved | {"course": saved["course"][:99]})
    with pytest.raises(ValueError, match="newer nearone"):
        other.load_state_dict(saved | {"about": '{"format": 99}'})


def test_existing_run_is_never_overwritten(tmp_path):
    Job(tmp_path).train(range(3)).monitor.close()
    second = Job(tmp_path)
    before = snapshot(second.optimizer)
    with pytest.raises(FileExistsError, match="already holds a run"), second.monitor:
        second.train([50])
    assert_same(snapshot(second.optimizer), before)
    assert nearone.load_run(tmp_path).steps["loss"].tolist() == [0, 1, 2]


def test_full_disk_at_the_first_step_ends_neither_the_training_nor_the_record(
    tmp_path, monkeypatch
):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.warns(RuntimeWarning, match="without a record"):
        job = Job(tmp_path).train(range(8))
    assert job.monitor.figures()["step"] == 8
    monkeypatch.undo()
    job.train(range(8, 10)).monitor.close()
    assert nearone.load_run(tmp_path).steps["loss"].tolist() == [8, 9]


@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(f"{path}-moved")])
def test_record_goes_on_after_its_folder_is_removed(tmp_path, remove):
    job = Job(tmp_path / "run").train(range(6))
    job.monitor.figures()
    remove(tmp_path / "run")
    with pytest.warns(RuntimeWarning, match="deleted or moved. Its record starts anew at step 7"):
        job.train(range(6, 13)).monitor.close()
    assert nearone.load_run(tmp_path / "run").steps["loss"].tolist() == list(range(6, 13))


def test_value_logged_right_after_a_checkpoint_is_loaded_is_kept(tmp_path):
    first = Job(tmp_path).train(range(3))
    first.monitor.close()
    resumed = Job(tmp_path, checkpoint=first.checkpoint())
    resumed.monitor.log(validation=0.5)
    resumed.train([3]).monitor.close()
    validation = nearone.load_run(tmp_path).steps["validation"]
    np.testing.assert_array_equal(validation, [np.nan, np.nan, 0.5, np.nan])


def test_small_tensors_are_totalled_together_and_each_gets_its_own(tmp_path):
    shapes = [(size % 5 + 1,) for size in range(150)]
    params = parameters([*shapes[:70], (60, 50), *shapes[70:]])
    optimizer = nearone.Adam(params)
    with nearone.Monitor(optimizer, tmp_path, level="full") as monitor:
        train(optimizer, range(2))
    norms = nearone.load_run(tmp_path).windows[0]["layers"]["weight_norm"]
    assert norms == pytest.approx([p.norm().item() for p in params], rel=1e-5)
    with mock.patch("torch.maximum", wraps=torch.maximum) as maximum:
        assert monitor.constants()["d"] == sum(p.numel() for p in params)
    assert maximum.call_count == 3


def test_layer_that_never_gets_a_gradient_is_reported(tmp_path):
    used, unused, frozen = parameters()
    optimizer = nearone.Adam([("used", used), ("unused", unused), ("frozen", frozen)])
    frozen.requires_grad_(False)
    with nearone.Monitor(optimizer, tmp_path, window=2):
        set_gradients([used], 0)
        optimizer.step()
    text = summary(nearone.load_run(tmp_path))
    assert "Frozen or unused: unused (" in text
    assert "!" not in text


SCRIPT = """
import os, sys, time, torch, nearone
p = torch.zeros(3, requires_grad=True); p.grad = torch.ones(3)
optimizer = nearone.Adam([p])
monitor = nearone.Monitor(optimizer, sys.argv[1])
for step in range(7):
    optimizer.step(); monitor.log(loss=step)
if sys.argv[2] == "kill":
    while len(nearone.load_run(sys.argv[1]).steps.get("loss", ())) < 7:
        time.sleep(0.05)
    os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("ending", ["kill", "exit"])
def test_steps_reach_the_disk_without_a_close(tmp_path, ending):
    result = subprocess.run([sys.executable, "-c", SCRIPT, tmp_path, ending], timeout=120)
    assert (result.returncode == 0) == (ending == "exit")
    assert nearone.load_run(tmp_path).steps["loss"].tolist() == list(range(7))


def test_abandoned_monitor_is_collected_and_its_record_finished(tmp_path):
    weights = weakref.ref(Job(tmp_path).train(range(3)).model[0])
    for _ in range(600):
        gc.collect()
        if weights() is None:
            break
        time.sleep(0.1)
    assert weights() is None
    assert len(nearone.load_run(tmp_path).steps["step"]) == 3


@pytest.mark.parametrize(("owner", "name"), [(Routes, "run"), (MonitorState, "add")])
def test_ctrl_c_waits_for_the_whole_step_and_its_sums(monkeypatch, owner, name):
    job, method = Job(None).train(range(2)), getattr(owner, name)
    job.monitor.figures()

    def interrupted(*arguments):
        results = method(*arguments)
        os.kill(os.getpid(), signal.SIGINT)
        return results

    monkeypatch.setattr(owner, name, interrupted)
    inherited = signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # a background job's is off
    with pytest.raises(KeyboardInterrupt):
        job.train([2]).monitor.figures()
    assert signal.signal(signal.SIGINT, inherited) is signal.default_int_handler
    monkeypatch.undo()
    unbroken = Job(None).train(range(2))
    unbroken.monitor.figures()
    assert job.monitor.figures()["step"] == 3
    assert job.monitor.measure("gradient") == unbroken.train([2]).monitor.measure("gradient")


def test_memory_does_not_grow_with_the_steps(tmp_path):
    optimizer = nearone.Adam(parameters([(3,)]))
    train(optimizer, range(1))
    with nearone.Monitor(optimizer, tmp_path, level="full") as monitor:
        optimizer.step()
        tracemalloc.start()
        held = []
        for steps in (999, 4000):
            for _ in range(steps):
                optimizer.step()
                monitor.log(loss=1.0)
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert held[1] - held[0] < 4000 * 8


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (
            lambda o: nearone.Monitor(torch.optim.Adam(parameters()), level="full"),
            TypeError,
            "Use nearone.AdamW",
        ),
        (lambda o: nearone.Monitor(torch.nn.Linear(1, 1)), TypeError, "watches a torch.optim"),
        (lambda o: nearone.Monitor(o, level="all"), ValueError, "'basic' or 'full'"),
        (lambda o: nearone.Monitor(o, window=0), ValueError, "at least 2"),
        (lambda o: nearone.Monitor(o, __file__), OSError, "test_recording"),
        (lambda o: [nearone.Monitor(o), nearone.Monitor(o)], ValueError, "has a monitor already"),
        (lambda o: nearone.Monitor(o).log(loss=torch.ones(2)), ValueError, "loss must be one"),
        (lambda o: nearone.Monitor(o).log(z=torch.tensor(1j)), ValueError, "z must be one"),
        (lambda o: nearone.Monitor(o).log(note="fine"), ValueError, "note must be one"),
    ],
)
def test_misuse_is_explained(use, error, message):
    with pytest.raises(error, match=message):
        use(nearone.Adam(parameters()))


def test_load_that_fails_half_way_changes_nothing():
    job = Job(None).train(range(3))
    saved = job.monitor.state_dict()
    del saved["vectors"]["2/w"]
    with pytest.raises(ValueError, match="damaged: it lacks '2/w'"):
        job.monitor.load_state_dict(saved)
    expected = Job(None).train(range(6)).monitor.measure("gradient")
    assert job.train(range(3, 6)).monitor.measure("gradient") == pytest.approx(expected, rel=1e-12)


def test_rehearsal_by_distributed_checkpoint_is_no_step():
    model = torch.nn.ParameterList(parameters())
    with nearone.Monitor(optimizer := nearone.SGD(model.parameters())) as monitor:
        train(optimizer, range(3))
        optimizer.zero_grad()
        get_optimizer_state_dict(model, optimizer)
    assert monitor.steps == 3


@pytest.mark.filterwarnings("ignore:nearone.*not finite")
@pytest.mark.parametrize("place", [0, 20, 8999])
def test_extremes_report_a_nan_as_sums_do(tmp_path, backend, place):
    optimizer = nearone.Adam(params := parameters([(3,), (9000,), (3,)]))
    with nearone.Monitor(optimizer, tmp_path, level="full") as monitor:
        train(optimizer, range(1))
        params[1].grad[place] = math.nan
        optimizer.step()
    steps = nearone.load_run(tmp_path).steps
    for name in ("gradient_norm", "max_gradient_square", "min_v"):
        assert np.isnan(steps[name]).tolist() == [False, True], name
    assert all(math.isnan(monitor.constants()[name]) for name in ("M", "B", "v_min", "D_tilde"))
