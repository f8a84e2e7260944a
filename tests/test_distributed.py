"""Two real processes on gloo, against one process."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import engines, muon_ranks
from support.engines import SAVED_AT, STEPS, WINDOW, Training, resumed

import nearone

pytestmark = [
    pytest.mark.xdist_group("distributed"),
    pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)"),
]
ENGINES = ["ddp", "zero", "fsdp", "tensor"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("distributed")


@pytest.fixture(scope="module")
def alone(folder):
    training = Training("alone", folder / "alone").train(range(SAVED_AT))
    dcp.save(training.checkpoint(), checkpoint_id=folder / "alone-checkpoint")
    return training.train(range(SAVED_AT, STEPS)).outcome()


@pytest.fixture(scope="module")
def ranks(folder, alone):
    loopback = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    environment = os.environ | loopback | {"OMP_NUM_THREADS": "1"}
    commands = ([sys.executable, engines.__file__, str(rank), folder] for rank in range(2))
    processes = [subprocess.Popen(command, env=environment) for command in commands]
    try:
        assert [process.wait(timeout=150) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


def assert_alike(outcome, expected):
    torch.testing.assert_close(outcome, expected, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("engine", ENGINES)
def test_weights_norms_measures_and_bounds_equal_one_processs(ranks, alone, engine):
    assert "theorem 3.5 gradient" in alone["bounds"]
    assert max(alone["norms"]) > engines.SETTINGS["max_grad_norm"]
    for results in ranks:
        assert_alike(results[engine], alone)
        assert results[engine, "eager weights"] == 0


@pytest.mark.parametrize("name", [*ENGINES, "ddp-resumed", "fsdp-resumed"])
def test_one_record_equals_one_processs(ranks, folder, name):
    run, expected = nearone.load_run(folder / name), nearone.load_run(folder / "alone")
    for column in expected.steps.keys() - {"time"}:
        np.testing.assert_allclose(run.steps[column], expected.steps[column], rtol=1e-9, atol=1e-15)
    layers, expected_layers = run.windows[-1]["layers"], expected.windows[-1]["layers"]
    assert layers["name"] == expected_layers["name"]
    assert layers["moved"] == pytest.approx(expected_layers["moved"])
    assert run.info["weights"] == expected.info["weights"]
    assert len(run.superseded) == name.endswith("resumed")


@pytest.mark.parametrize("engine", ENGINES)
def test_monitor_adds_no_collective_to_an_ordinary_step(ranks, engine):
    """The theorems' measures leave out the first step, so its sums are fetched on their own."""
    steps = [step for step, count in enumerate(ranks[1][engine, "collectives"], 1) if count]
    assert steps == ([] if engine == "ddp" else [1, WINDOW, 2 * WINDOW])


@pytest.mark.parametrize("saved_by", ["ddp", "zero", "fsdp", "alone"])
def test_resume_on_two_ranks(ranks, alone, saved_by):
    for results in ranks:
        assert_alike(results[saved_by, "resumed"], alone)


def test_resume_of_two_ranks_on_one(ranks, folder, alone):
    training = resumed("alone", folder / "fsdp-checkpoint").train(range(SAVED_AT, STEPS))
    assert_alike(training.outcome(), alone)


def test_bfloat16_replicas_stay_bit_identical(ranks):
    first, second = (results["bfloat16"]["weights"] for results in ranks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(
        first["0.weight"], Training("alone", dtype=torch.bfloat16).start["0.weight"]
    )


def test_clipping_of_hidden_shards_is_refused(ranks):
    assert "only this process's shards" in ranks[0]["fsdp1"]


def test_failing_run_keeps_its_rates_logs_and_event_with_no_collective(ranks, folder):
    assert [results["gathers of a failing run"] for results in ranks] == [0, 0]
    run = nearone.load_run(folder / "failed")
    assert run.steps["loss"].tolist() == list(range(1, 401))
    assert (run.steps["lr/0"] == 0.01).all()
    assert "gradient_norm" not in run.steps  # one rank cannot know it
    assert [(e["step"], e["kind"]) for e in run.events] == [(399, "non-finite gradient")]


def test_zero_is_found_without_a_monitor(ranks):
    assert [results["zero's norm"] for results in ranks] == pytest.approx([6**0.5] * 2)


def test_packed_moments_and_the_average_reshard_exactly(ranks, folder):
    _, alone = engines.packed_checkpoint("alone", folder / "packed-checkpoint")
    for results in ranks:
        for other in alone, results["packed", "resharded"]:
            torch.testing.assert_close(other, results["packed"], rtol=0, atol=0)


def test_muon_on_two_ranks_equals_one(ranks):
    first, second = (results["muon"] for results in ranks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    alone = muon_ranks.trained()
    for engine in muon_ranks.ENGINES:
        torch.testing.assert_close(first[engine], alone, rtol=0, atol=1e-10)
    torch.testing.assert_close(first["fsdp", 32], first["ddp", 32], rtol=0, atol=1e-3)
