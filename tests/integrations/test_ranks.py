"""The callbacks on two real processes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from integrations.problem import assert_same_record

import nearone

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and names the loopback")


def test_one_rank_writes_a_record_that_resumes_as_if_unbroken(tmp_path, subtests):
    result = subprocess.run(
        [sys.executable, "-m", "integrations.two_ranks", tmp_path],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    for name in ("lightning_ddp", "transformers_ddp", "lightning_fsdp2"):
        with subtests.test(name):
            folder = tmp_path / name
            assert (folder / "finished").exists(), result.stderr[-4000:]
            assert_same_record(folder / "resumed", folder / "whole")
            run = nearone.load_run(folder / "resumed")
            assert list(run.steps["step"]) == list(range(1, 13))
            clips = name == "transformers_ddp"
            assert run.logged == ["loss", *["unclipped_gradient_norm"] * clips]
            assert len(run.superseded) == 1
