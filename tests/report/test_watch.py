"""`nearone report --watch`, with each of its pauses standing for some training."""

import math
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from nearone.cli import main
from nearone.record import RecordWriter
from nearone.report import write_html


def test_the_page_follows_a_run_from_before_its_start(tmp_path, monkeypatch, capsys):
    folder, page = tmp_path / "run", tmp_path / "page.html"

    def training():
        assert not folder.exists()
        assert not page.exists()
        with closing(RecordWriter.create(folder, {}, "id")) as writer:
            for step, loss in enumerate([2.0, 1.0, math.nan], start=1):
                writer.write_steps({"step": [step]})
                writer.write_logs("loss", [step], [loss])
                yield
                assert f"{step}</span>" in page.read_text("utf-8")
        assert 'data-refresh="2.0"' in page.read_text("utf-8")
        written = page.stat().st_mtime_ns
        yield
        assert page.stat().st_mtime_ns == written
        shutil.rmtree(folder)
        yield
        raise KeyboardInterrupt

    pauses = training()
    monkeypatch.setattr("time.sleep", lambda seconds: next(pauses))
    assert main(["report", "--watch", str(folder), "--every=2", f"--out={page}"]) == 0
    assert 'data-refresh="' not in page.read_text("utf-8")
    assert "Broken: non-finite at step 3" in page.read_text("utf-8")
    printed = capsys.readouterr().out
    assert [printed.count(word) for word in ("Waiting:", "Healthy:", "Broken:")] == [2, 1, 1]


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf"])
def test_a_bad_interval_is_named(seconds, capsys):
    assert main(["report", "run", "--watch", f"--every={seconds}"]) == 1
    assert "--every must be" in capsys.readouterr().err


def test_a_failed_write_leaves_the_earlier_page_whole(make_run, tmp_path, monkeypatch):
    def fill_the_disk(path, text, encoding):
        path.write_bytes(text[:100].encode())
        raise OSError("No space left on device")

    write_html(run := make_run(steps=3), page := tmp_path / "out" / "page.html")
    before = page.read_bytes()
    monkeypatch.setattr(Path, "write_text", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        write_html(run, page)
    assert [file.read_bytes() for file in page.parent.iterdir()] == [before]
