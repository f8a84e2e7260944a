import re

import pytest

import nearone
from nearone.cli import main


def test_demo_trains_as_torch_does_on_the_kernel_and_reports(tmp_path, capsys, eager_positions):
    assert main(["demo", "--steps", "40", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    ours, theirs = map(float, re.findall(r"AdamW +([\d.]+) +[\d.]+ ms", printed))
    losses = nearone.load_run(tmp_path / "transformer").steps["loss"]
    assert len(losses) == 40
    assert ours == pytest.approx(theirs, abs=0.002)
    assert ours < losses[0] - 1
    assert not eager_positions
    assert "theorem 3.3" in printed.lower()
    assert (tmp_path / "report.html").stat().st_size > 100_000

    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "Choose another --out" in capsys.readouterr().err
    assert main(["report", str(tmp_path / "transformer"), str(tmp_path / "theorem-3.6")]) == 0


def test_mistakes_get_one_line(tmp_path, capsys):
    assert main(["report", str(tmp_path / "absent")]) == 1
    assert main(["demo", "--steps", "0"]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 2
