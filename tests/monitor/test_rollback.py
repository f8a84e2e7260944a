"""Steps that a tool undoes, by restoring the optimizer and the weights, are superseded."""

import copy

import numpy as np
import pytest
import torch
from support.pairs import parameters, train

import nearone


class Job:
    def __init__(self, path, cls=nearone.Adam, level="full", window=10):
        self.model, self.path = torch.nn.ParameterList(parameters(dtype=torch.float64)), path
        self.optimizer = cls(self.model.parameters(), lr=0.05)
        self.monitor = nearone.Monitor(self.optimizer, path, level=level, window=window)

    def train(self, seeds):
        for seed in seeds:
            train(self.optimizer, [seed])
            self.monitor.log(loss=seed)
        return self

    def save(self):
        return copy.deepcopy((self.optimizer.state_dict(), self.model.state_dict()))

    def load(self, saved):
        self.optimizer.load_state_dict(saved[0])
        self.model.load_state_dict(saved[1])

    def assign(self, saved):
        """As ZeroRedundancyOptimizer restores its inner optimizer."""
        for index, p in enumerate(self.model):
            self.optimizer.state[p] = copy.deepcopy(saved[0]["state"].get(index, {}))
        self.model.load_state_dict(saved[1])

    def record(self):
        self.monitor.close()
        return nearone.load_run(self.path)


@pytest.mark.parametrize("saved_at", [0, 4, 10])
@pytest.mark.parametrize(
    ("cls", "restore"),
    [(nearone.Adam, Job.load), (nearone.Adam, Job.assign), (nearone.SGD, Job.load)],
)
def test_run_equals_one_without_the_detour(tmp_path, saved_at, cls, restore):
    straight, job = Job(tmp_path / "straight", cls).train(range(25)), Job(tmp_path / "detour", cls)
    saved = job.train(range(saved_at)).save()
    for _ in range(2):
        restore(job.train(range(100, 108)), saved)
    run, expected = job.train(range(saved_at, 25)).record(), straight.record()
    assert job.monitor.steps == 25
    for name in expected.steps.keys() - {"time"}:
        np.testing.assert_allclose(run.steps[name], expected.steps[name], rtol=1e-12, err_msg=name)
    assert [w["gradient_measure"] for w in run.windows] == pytest.approx(
        [w["gradient_measure"] for w in expected.windows]
    )
    values = [[b.value or 0 for b in each.monitor.bounds()] for each in (job, straight)]
    assert values[0] == pytest.approx(values[1], rel=1e-9)
    assert [part.steps["loss"].tolist() for part in run.superseded] == [list(range(100, 108))] * 2


def test_basic_level_restarts_a_window_whose_start_it_no_longer_has(tmp_path):
    job = Job(tmp_path, level="basic")
    saved = job.train(range(14)).save()
    job.train(range(100, 108)).load(saved)
    run = job.train(range(14, 30)).record()
    assert run.steps["loss"].tolist() == list(range(30))
    spans = [(w["first_step"], w["step"], w["whole"]) for w in run.windows]
    assert spans == [(1, 10, True), (15, 20, False), (21, 30, True)]


def test_going_back_past_the_latest_save_restarts_the_sums_and_says_from_where(tmp_path):
    job = Job(tmp_path)
    saved = job.train(range(4)).save()
    job.train(range(100, 103)).save()
    job.train(range(103, 105)).load(saved)
    assert job.train(range(4, 9)).record().steps["loss"].tolist() == list(range(9))
    late = Job(None)
    late.monitor.close()
    train(late.optimizer, range(4))
    late.monitor = nearone.Monitor(late.optimizer, level="full")
    expected = late.train(range(4, 9)).monitor.measure("gradient")
    assert job.monitor.measure("gradient") == pytest.approx(expected)
    assert {bound.steps for bound in job.monitor.bounds()} == {(5, 9)}


@pytest.mark.parametrize("part", ["optimizer", "model"])
def test_steps_stay_if_only_one_of_the_two_is_restored(tmp_path, part):
    job = Job(tmp_path)
    saved = dict(zip(("optimizer", "model"), job.train(range(3)).save(), strict=True))
    getattr(job.train(range(3, 6)), part).load_state_dict(saved[part])
    run = job.train(range(6, 9)).record()
    assert (run.steps["loss"].tolist(), run.superseded) == (list(range(9)), [])


def test_loading_the_best_checkpoint_after_training_hides_no_step(tmp_path):
    job = Job(tmp_path)
    best = job.train(range(5)).save()
    job.train(range(5, 20)).load(best)
    job.monitor.log(test_loss=0.5)
    assert (job.monitor.steps, len(job.record().steps["step"])) == (20, 20)


def test_steps_that_move_nothing_are_no_rollback():
    optimizer = nearone.SGD(parameters(), lr=0.0)
    with nearone.Monitor(optimizer) as monitor:
        train(optimizer, range(5))
        optimizer.add_param_group({"params": parameters()})
        train(optimizer, range(1))
    assert monitor.steps == 6
