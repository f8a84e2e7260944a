"""Resuming, and who may write in a folder."""

import errno
import os
import sqlite3
import tempfile
from contextlib import closing
from functools import partial

import pytest
from numpy.testing import assert_array_equal

from nearone.record import RecordError, RecordWriter, check_writable, holds_run, load_run


def train(writer, first, last, mark):
    """Record steps first..last, marking everything with `mark`; return the lineage."""
    with closing(writer):
        for step in range(first, last + 1):
            writer.write_steps({"step": [step], "mark": [mark]})
            writer.write_logs("loss", [step], [mark])
            writer.write_window({"first_step": step, "step": step, "mark": mark})
            writer.write_event({"step": step, "mark": mark})
    return writer.lineage


def assert_marks(run, marks, first=1):
    assert_array_equal(run.steps["step"], range(first, first + len(marks)))
    assert list(run.steps["mark"]) == list(run.steps["loss"]) == marks
    assert [w["mark"] for w in run.windows] == [e["mark"] for e in run.events] == marks


def test_resuming_supersedes_and_a_superseded_branch_can_be_resumed(tmp_path):
    first = train(RecordWriter.create(tmp_path, {}, "id"), 1, 5, mark=1)
    second = train(RecordWriter.resume(tmp_path, {"level": "full"}, "id", 2, first), 3, 4, mark=2)
    run = load_run(tmp_path)
    assert_marks(run, [1, 1, 2, 2])
    assert run.info == {"level": "full"}
    (cut,) = run.superseded
    assert_marks(cut, [1, 1, 1], first=3)
    assert_marks(load_run(tmp_path, lineage=cut.lineage), [1] * 5)

    train(RecordWriter.resume(tmp_path, {}, "id", 4, first), 5, 6, mark=3)
    assert_marks(load_run(tmp_path), [1, 1, 1, 1, 3, 3])
    assert [part.lineage for part in load_run(tmp_path).superseded] == [first, second]

    train(RecordWriter.resume(tmp_path, {}, "id", 3, second), 4, 4, mark=4)
    assert_marks(load_run(tmp_path), [1, 1, 2, 4])
    with pytest.raises(RecordError, match=second):
        load_run(tmp_path, lineage="unknown")


def test_a_resumed_writer_finishes_the_window_and_the_step_it_inherits(tmp_path):
    with closing(RecordWriter.create(tmp_path, {}, "id")) as writer:
        writer.write_steps({"step": [1]})
        writer.write_window({"first_step": 1, "step": 1})
    with closing(RecordWriter.resume(tmp_path, {}, "id", 1, writer.lineage)) as writer:
        writer.write_logs("loss", [1], [7.0])
        writer.write_window({"first_step": 1, "step": 2})
    run = load_run(tmp_path)
    assert (run.windows, run.superseded) == ([{"first_step": 1, "step": 2}], [])
    assert_array_equal(run.steps["loss"], [7.0])


def test_resuming_into_a_new_folder_starts_after_the_checkpoint(tmp_path):
    train(RecordWriter.resume(tmp_path / "a" / "b", {}, "id", 10, "elsewhere"), 11, 12, mark=1)
    assert_marks(load_run(tmp_path / "a" / "b"), [1, 1], first=11)


def test_a_run_is_neither_overwritten_nor_continued_by_another(tmp_path):
    lineage = train(RecordWriter.create(tmp_path, {}, "id"), 1, 2, mark=1)
    with pytest.raises(FileExistsError, match="Choose another folder"):
        RecordWriter.create(tmp_path, {}, "id")
    with pytest.raises(RecordError, match="another run"):
        RecordWriter.resume(tmp_path, {}, "other", 1, lineage)
    train(RecordWriter.resume(tmp_path, {}, "id", 2, lineage), 3, 3, mark=2)
    assert_marks(load_run(tmp_path), [1, 1, 2])


def test_a_second_writer_is_refused_until_the_first_is_gone(tmp_path):
    writer = RecordWriter.create(tmp_path, {}, "id")
    lineage = writer.lineage
    with pytest.raises(FileExistsError, match="being written"):
        RecordWriter.resume(tmp_path, {}, "id", 0, lineage)
    del writer
    RecordWriter.resume(tmp_path, {}, "id", 0, lineage).close()


def test_a_file_system_without_locks_warns_and_records(tmp_path, monkeypatch):
    class Lockless(sqlite3.Connection):
        def executescript(self, script):
            error = sqlite3.OperationalError("disk I/O error")
            error.sqlite_errorcode = sqlite3.SQLITE_IOERR_LOCK
            raise error

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Lockless))
    with pytest.warns(UserWarning, match="Cannot lock"):
        train(RecordWriter.create(tmp_path, {}, "id"), 1, 1, mark=1)
    assert_marks(load_run(tmp_path), [1])


def test_what_a_killed_start_leaves_does_not_block_the_next(tmp_path):
    (tmp_path / "writer.lock").touch()
    (tmp_path / "run.partial").write_text('{"form')
    lineage = train(RecordWriter.create(tmp_path, {}, "id"), 1, 1, mark=1)
    (tmp_path / "segment.partial").mkdir()
    train(RecordWriter.resume(tmp_path, {}, "id", 1, lineage), 2, 2, mark=2)
    assert_marks(load_run(tmp_path), [1, 2])


def test_check_writable_accepts_new_folders_and_runs_and_leaves_nothing(tmp_path):
    check_writable(tmp_path / "new" / "run")
    check_writable(tmp_path)
    assert os.listdir(tmp_path) == []
    assert not holds_run(tmp_path)
    RecordWriter.create(tmp_path, {}, "id").close()
    check_writable(tmp_path)
    assert holds_run(tmp_path)


def test_check_writable_refuses_files_and_foreign_folders(tmp_path):
    file = tmp_path / "run.json"
    file.write_text("{}")
    for path in (file, file / "below"):
        with pytest.raises(NotADirectoryError, match=r"run\.json is not a folder"):
            check_writable(path)
    with pytest.raises(FileExistsError, match="files but no run"):
        RecordWriter.create(tmp_path, {}, "id")
    assert os.listdir(tmp_path) == ["run.json"]


def test_check_writable_refuses_a_read_only_folder(tmp_path, monkeypatch):
    def refuse(dir):  # permissions would not stop root
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    with pytest.raises(OSError, match="Read-only file system"):
        check_writable(tmp_path / "run")
