import io
import re
from unittest.mock import Mock

import pytest

import nearone
from nearone.cli import main
from nearone.record import RecordWriter


def test_demo_trains_as_torch_does_on_the_kernel_and_reports(tmp_path, capsys, eager_positions):
    assert main(["demo", "--steps", "40", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    ours, theirs = map(float, re.findall(r"AdamW +([\d.]+) +[\d.]+ ms", printed))
    losses = nearone.load_run(tmp_path / "transformer").steps["loss"]
    assert len(losses) == 40
    assert ours == pytest.approx(theirs, abs=0.002)
    assert ours < losses[0] - 1
    assert not eager_positions
    assert re.match(r"transformer: .*\n  Healthy: .*\n  Next: ", printed)
    assert "theorem 3.3" in printed.lower()
    assert (tmp_path / "report.html").stat().st_size > 100_000

    assert main(["demo", "--out", str(tmp_path)]) == 1
    assert "Choose another --out" in capsys.readouterr().err
    assert main(["report", str(tmp_path / "transformer"), str(tmp_path / "theorem-3.6")]) == 0


def test_mistakes_get_one_line(tmp_path, capsys):
    assert main(["report", str(tmp_path / "absent")]) == 1
    assert main(["demo", "--steps", "0"]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 2


def test_an_error_cannot_steer_the_terminal(capsys):
    assert main(["report", "\x1b[2J"]) == 1
    assert r"nearone: \x1b[2J holds no run" in capsys.readouterr().err


def test_a_name_that_the_output_cannot_encode_is_spelt_out(tmp_path, monkeypatch):
    RecordWriter.create(tmp_path / "β", {}, "id").close()
    monkeypatch.setattr("sys.stdout", output := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["report", str(tmp_path / "β")]) == 0
    output.seek(0)
    assert output.read().startswith(r"\u03b2: ")


def test_ctrl_c_during_a_commands_imports_gets_one_line(monkeypatch, capsys):
    monkeypatch.setattr("nearone.cli.import_module", Mock(side_effect=KeyboardInterrupt))
    assert main(["demo"]) == 130
    assert capsys.readouterr().err == "nearone: interrupted\n"


def test_demo_does_not_start_if_its_page_would_replace_another_file(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert main(["demo", "--steps", "1", "--out", str(tmp_path)]) == 1
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
