import os
import pickle
import shutil
import struct
import sys
import tempfile
from dataclasses import replace
from functools import partial
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from torch import nn

from nearone import Workload
from nearone.trials import Runner, Trial, searching
from nearone.trials.cache import fingerprint
from nearone.trials.hashing import content_hash
from nearone.trials.pickling import dumps
from nearone.workloads import load_workload

SOURCE = """
import functools, threading
import numpy as np, torch, nearone
import runner_test_helper as helper

POWER = 2
DATA = torch.linspace(0, 1, 6000).reshape(3000, 2)

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows, self.lock, self.tags = DATA.numpy(), threading.Lock(), {"a", "b", "c"}
    def __len__(self):
        return len(self.rows)
    def __getitem__(self, index):
        return {"x": self.rows[index]}

class Net(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.drop = torch.nn.Linear(2, width), torch.nn.Dropout(0.1)
    def forward(self, x):
        return self.drop(self.first(x)).tanh()

@functools.lru_cache
def offset():
    return 0.5

def make_loss(scale):
    @torch.enable_grad()
    def loss(model, batch, shift=0.0):
        error = helper.bend(model(batch["x"])) - offset() + shift
        return scale * error.abs().pow(POWER).mean()
    return loss

workload = nearone.Workload(functools.partial(Net, 4), Rows(), make_loss(1.0))
"""
HELPER = "def bend(x):\n    return x * 1.5\n"
TRIALS = [Trial(lr=lr, steps=12, batch_size=4, eval_samples=16) for lr in (0.01, 0.03, 0.1, 0.3)]


@pytest.fixture
def load(tmp_path, monkeypatch):
    """The workload above, after replacing one piece of its source."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(old="", new=""):
        assert old in SOURCE + HELPER
        sys.modules.pop("runner_test_helper", None)
        (tmp_path / "runner_test_helper.py").write_text(HELPER.replace(old, new))
        (tmp_path / "own.py").write_text(SOURCE.replace(old, new))
        return load_workload(f"{tmp_path}/own.py:workload")

    return load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("POWER = 2", "POWER = 3"),
        (".tanh()", ".sin()"),
        ("Dropout(0.1)", "Dropout(0.2)"),
        ("Net, 4", "Net, 5"),
        ("make_loss(1.0)", "make_loss(2.0)"),
        ("shift=0.0", "shift=0.1"),
        ("return 0.5", "return 0.6"),
        ("x * 1.5", "x * 2.5"),
        ("self.rows[index]", "self.rows[index] + (index == 1)"),
        ("class Rows", "DATA[1, 1] += 1e-6\nclass Rows"),
        ("make_loss(1.0))", "make_loss(1.0), validation=Rows())"),
        ("make_loss(1.0))", "make_loss(1.0), collate=torch.utils.data.default_collate)"),
    ],
)
def test_any_change_of_code_or_data_is_another_workload(load, old, new):
    assert fingerprint(load()) != fingerprint(load(old, new))


def test_a_comment_is_no_change(load):
    assert fingerprint(load()) == fingerprint(load("POWER = 2", "# squares\n\nPOWER = 2"))


def test_each_slice_of_a_mapped_file_and_each_split_is_other_data(tmp_path):
    np.arange(10).tofile(tmp_path / "tokens")
    tokens = np.memmap(tmp_path / "tokens", int, "r")
    assert content_hash(tokens[:5]) == content_hash(tokens[:5]) != content_hash(tokens[5:])
    assert (
        len({content_hash(numbers) for numbers in ([1, 2], [2, 1], [1.0, 2], [True, 2], [])}) == 5
    )


def test_a_change_at_the_end_of_a_long_chain_of_calls():
    def chain(end):
        function = partial(float, end)
        for _ in range(2000):
            function = (lambda inner: lambda: inner())(function)
        return function

    assert content_hash(chain(1)) == content_hash(chain(1)) != content_hash(chain(2))


class Files:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return float(self.paths[index].read_text())


def test_files_behind_the_data_and_the_model_count(tmp_path):
    usual, rare, weights = tmp_path / "usual", tmp_path / "rare", tmp_path / "weights"
    for path in usual, rare, weights:
        path.write_text("1")
    workload = Workload(
        lambda: nn.PReLU(init=float(weights.read_text())),
        Files([usual, rare] + [usual] * 5000),  # the evenly spaced samples miss the second
        lambda model, x: model(x).mean(),
    )
    seen = {fingerprint(workload)}
    for path in rare, weights:
        path.write_text("2.5")
        seen.add(fingerprint(workload))
    assert len(seen) == 3


def test_data_changed_in_place_is_not_served_stale():
    workload, runner = load_workload("quadratic"), Runner(progress=False)
    (before,) = runner.run(workload, TRIALS[:1])
    workload.dataset.tensors[0].add_(1)
    assert runner.run(workload, TRIALS[:1])[0].loss != before.loss


def interruptible(training):
    if os.environ.get("INTERRUPT_AT") == str(training.trial.lr):
        raise KeyboardInterrupt
    return training.run().curve


def test_an_interrupted_search_resumes(load, tmp_path, monkeypatch):
    def search():
        runner = Runner(cache=tmp_path / "kept", progress=False)
        return runner.run(load(), TRIALS, interruptible), runner.trials_run

    monkeypatch.setenv("INTERRUPT_AT", "0.3")
    with pytest.raises(KeyboardInterrupt):
        search()
    monkeypatch.delenv("INTERRUPT_AT")
    expected = [result.curve for result in Runner(progress=False).run(load(), TRIALS)]
    assert search() == (expected, 1)
    assert search() == (expected, 0)
    next((tmp_path / "kept").iterdir()).write_bytes(b"cut sh")
    assert search() == (expected, 1)


def test_a_damaged_number_runs_again(tmp_path):
    def search():
        runner = Runner(cache=tmp_path, progress=False)
        return runner.run(load_workload("quadratic"), TRIALS[:1])[0].loss, runner.trials_run

    loss, _ = search()
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes().replace(struct.pack(">d", loss), bytes(8)))
    assert search() == (loss, 1)
    assert search() == (loss, 0)


def test_a_read_only_cache_is_read_and_fails_before_any_new_trial(tmp_path, monkeypatch):
    def refuse(**_):  # permissions do not bind root
        raise PermissionError(13, "Permission denied")

    workload, runner = load_workload("quadratic"), Runner(cache=tmp_path, progress=False)
    kept = runner.run(workload, TRIALS[:1])
    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    assert runner.run(workload, TRIALS[:1]) == kept
    with pytest.raises(OSError, match=r"Permission denied\. Name another folder"):
        runner.run(workload, TRIALS, lambda _: 1 / 0)


def test_a_cache_deleted_during_a_trial_comes_back(tmp_path):
    folder = tmp_path / "kept"
    runner = Runner(cache=folder, progress=False)
    runner.run(load_workload("quadratic"), TRIALS[:1], lambda _: shutil.rmtree(folder))
    assert len(list(folder.iterdir())) == 1


@pytest.mark.parametrize(("runner", "expected"), [(None, 0), (Runner(), 1)])
def test_a_search_reads_its_data_at_most_once(runner, expected, monkeypatch):
    workload, reads = load_workload("quadratic"), []
    monkeypatch.setattr("nearone.trials.runner.fingerprint", reads.append)
    other = replace(workload, loss=lambda model, batch: 2 * workload.loss(model, batch))
    with searching(runner) as runner:
        first, _ = (runner.run(workload, [trial]) for trial in TRIALS[:2])
        assert len(reads) == expected
        assert expected or runner.run(other, TRIALS[:1])[0].loss > 1.9 * first[0].loss


def test_a_trial_runs_once_for_each_procedure():
    def scaled(factor, training):
        return factor * training.run().loss

    workload, runner = load_workload("quadratic"), Runner(progress=False)
    spellings = [replace(TRIALS[0], lr=1), replace(TRIALS[0], lr=1.0)]
    once, again = runner.run(workload, spellings, partial(scaled, 1))
    assert runner.run(workload, spellings, partial(scaled, 2)) == [2 * once, 2 * again]
    assert runner.trials_run == 2


def test_progress_shows_the_time_left(capsys):
    Runner().run(load_workload("quadratic"), TRIALS, label="Probing")
    out, err = capsys.readouterr()
    assert not out
    assert "Probing" in err
    assert "left" in err


def self_contained(load):
    """Without the helper module, which workers do not have, and without what cannot pickle."""
    workload = load('helper.bend(model(batch["x"])) - offset()', 'model(batch["x"])')
    del workload.dataset.lock
    return workload


def test_local_workers_give_the_same_results_and_the_same_keys(load, tmp_path, monkeypatch):
    from joblib.externals.loky import get_reusable_executor

    def procedure(training):
        from nearone.trials.cache import fingerprint

        return training.run().curve, fingerprint(load_workload(name)), os.getpid()

    monkeypatch.setenv("PYTHONHASHSEED", "123")
    workload, expected = self_contained(load), fingerprint(load())
    name = f"{tmp_path}/own.py:workload"
    try:
        curves, keys, workers = zip(*Runner(2).run(workload, TRIALS, procedure), strict=True)
    finally:
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)
    assert list(curves) == [result.curve for result in Runner().run(workload, TRIALS)]
    assert set(keys) == {expected}
    assert os.getpid() not in workers


def test_no_more_workers_start_than_there_are_trials(monkeypatch):
    import joblib

    def parallel(jobs, **_):
        asked.append(jobs)
        return lambda tasks: (function(*arguments) for function, arguments, _ in tasks)

    asked, runner = [], Runner(64, progress=False)
    monkeypatch.setattr(joblib, "Parallel", parallel)
    for seed, count in enumerate([3, 2, 4]):
        runner.run(load_workload("quadratic"), [replace(t, seed=seed) for t in TRIALS[:count]])
    assert asked == [3, 3, 4]


def test_a_worker_that_dies_names_the_way_out(monkeypatch):
    from joblib.externals.loky.process_executor import TerminatedWorkerError

    monkeypatch.setattr("joblib.Parallel.__call__", Mock(side_effect=TerminatedWorkerError))
    with pytest.raises(OSError, match="fewer jobs"):
        Runner(2).run(load_workload("quadratic"), TRIALS)


def test_code_keeps_its_file_for_a_workers_traceback():
    assert pickle.loads(dumps(lambda: None, "workload")).__code__.co_filename == __file__


def test_rows_of_one_tensor_and_mapped_files_are_not_copied_to_workers(tmp_path):
    whole = torch.arange(4000.0).reshape(200, 20)
    rows = [*whole, whole.T[3, 5:], whole[2].view(torch.int32)]
    packed = dumps(rows, "workload")
    assert len(packed) < 4 * whole.nbytes
    torch.testing.assert_close(pickle.loads(packed), rows, rtol=0, atol=0)

    np.save(tmp_path / "tokens.npy", whole.numpy())
    part = np.load(tmp_path / "tokens.npy", mmap_mode="r")[150:20:-1, 3:]
    local, remote = (dumps(part, "workload", same_files=same) for same in (True, False))
    assert len(local) < 1000 < len(remote)
    np.testing.assert_array_equal(pickle.loads(local), part)


def test_a_dask_cluster_gives_the_same_results(load, tmp_path):
    distributed = pytest.importorskip("distributed")
    from dask import config

    def procedure(training):
        from distributed import get_worker

        return training.run().curve, get_worker().name

    workload = self_contained(load)
    with (
        config.set({"temporary-directory": str(tmp_path)}),
        distributed.LocalCluster(
            n_workers=1,
            threads_per_worker=3,  # which share the random streams that dropout draws from
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
        ) as cluster,
    ):
        outcomes = Runner(scheduler=cluster.scheduler_address).run(workload, TRIALS, procedure)
    assert outcomes == [(result.curve, 0) for result in Runner().run(workload, TRIALS)]


def test_a_workload_that_cannot_be_sent_says_so(load):
    with pytest.raises(ValueError, match=r"must pickle.*lock"):
        Runner(scheduler="never contacted").run(load(), TRIALS)


def test_bad_runners(tmp_path, monkeypatch):
    workload = load_workload("quadratic")
    with pytest.raises(ValueError, match="-1 for every core"):
        Runner(0)
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match="Name another folder"):
        Runner(cache=tmp_path / "file").run(workload, TRIALS)
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[dask\]"'):
        Runner(scheduler="never contacted")


def test_the_callers_threads_are_put_back(set_threads):
    set_threads(2)
    workload = load_workload("quadratic")
    assert Runner().run(workload, TRIALS[:1], lambda _: torch.get_num_threads()) == [1]
    assert torch.get_num_threads() == 2
