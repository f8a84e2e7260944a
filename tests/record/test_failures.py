"""Killed writers, damaged files and full disks."""

import errno
import os
import re
import shutil
import subprocess
import sys
import tracemalloc
from contextlib import closing

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearone.record import RecordError, RecordWriter, appender, check_writable, load_run

APPENDED = ["steps-1.bin", "logs.bin", "log-names.txt", "windows.txt", "events.txt"]


def record_steps(writer, first, last):
    for step in range(first, last + 1):
        writer.write_steps({"step": [step], "x": [step / 8]})
        writer.write_logs("loss", [step], [-step])
        writer.write_window({"first_step": step, "step": step})
        writer.write_event({"step": step})


def count_entries(path):
    """How many entries the record has, having checked that each kind is a correct prefix."""
    run = load_run(path)
    steps = run.steps["step"]
    losses = run.steps.get("loss", np.empty(0))
    kinds = [
        steps,
        run.steps.get("x", steps) * 8,
        -losses[~np.isnan(losses)],
        [window["step"] for window in run.windows],
        [event["step"] for event in run.events],
    ]
    for values in kinds:
        assert_array_equal(values, range(1, len(values) + 1))
    return sum(map(len, kinds))


@pytest.fixture
def record(tmp_path):
    with closing(RecordWriter.create(tmp_path, {}, "id")) as writer:
        record_steps(writer, 1, 3)
    return tmp_path


def test_a_killed_writer_leaves_all_it_wrote_and_frees_the_folder(tmp_path):
    program = """
import itertools, sys
from nearone.record import RecordWriter
writer = RecordWriter.create(sys.argv[1], {}, "id")
for step in itertools.count(1):
    writer.write_steps({"step": [step], "x": [step / 8]})
    writer.write_logs("loss", [step], [-step])
    if step == 500:
        print(writer.lineage, flush=True)
"""
    command = [sys.executable, "-c", program, str(tmp_path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
        try:
            lineage = trainer.stdout.readline().strip()
            seen_live = count_entries(tmp_path)
            with pytest.raises(FileExistsError, match="being written"):
                RecordWriter.resume(tmp_path, {}, "id", 400, lineage)
        finally:
            trainer.kill()
    assert count_entries(tmp_path) >= seen_live >= 3 * 500
    with closing(RecordWriter.resume(tmp_path, {}, "id", 400, lineage)) as writer:
        writer.write_steps({"step": [401], "x": [401 / 8]})
    assert count_entries(tmp_path) == 3 * 400 + 2


@pytest.mark.parametrize("name", APPENDED)
def test_a_file_cut_at_any_byte_gives_a_prefix(record, name):
    file = record / "segment-1" / name
    data = file.read_bytes()
    counts = []
    for size in range(len(data) + 1):
        file.write_bytes(data[:size])
        counts.append(count_entries(record))
    assert counts == sorted(counts)
    needed = len(data) - name.endswith(".txt")  # a line is whole without its newline
    assert counts[needed - 1] < counts[needed] == counts[-1] == 15
    assert len(set(counts)) == (2 if name == "log-names.txt" else 4)


@pytest.mark.parametrize("name", APPENDED)
def test_a_tail_of_zeros_is_a_torn_tail(record, name):
    file = record / "segment-1" / name
    file.write_bytes(file.read_bytes() + bytes(100))
    assert count_entries(record) == 15
    data = file.read_bytes()
    for size in range(len(data) - 140, len(data) - 100, 3):
        file.write_bytes(data[: max(size, 0)].ljust(len(data), b"\0"))
        count_entries(record)


@pytest.mark.parametrize("ending", [b"\r\n", b"\r", b" \n\n"])
def test_text_files_open_with_other_line_endings(record, ending):
    for file in record.glob("*/*.txt"):
        file.write_bytes(file.read_bytes().replace(b"\n", ending))
    assert count_entries(record) == 15


@pytest.mark.parametrize("name", [*APPENDED, "header.txt", "../run.json"])
@pytest.mark.parametrize("mask", [0x01, 0x80])
def test_any_flipped_byte_is_an_error_naming_the_file(record, name, mask):
    file = record / "segment-1" / name
    data = file.read_bytes()
    for position in range(len(data)):
        file.write_bytes(data[:position] + bytes([data[position] ^ mask]) + data[position + 1 :])
        with pytest.raises(RecordError, match=f"{file.name} is damaged"):
            load_run(record)


def test_the_way_out_of_damage_works(record):
    file = record / "segment-1" / "steps-1.bin"
    data = bytearray(file.read_bytes())
    data[-30] ^= 1
    file.write_bytes(data)
    with pytest.raises(RecordError, match="row 2") as error:
        load_run(record)
    os.truncate(file, int(re.search(r"first (\d+) bytes", str(error.value))[1]))
    assert_array_equal(load_run(record).steps["step"], [1])


def test_missing_parts_are_named(record):
    RecordWriter.resume(record, {}, "id", 3, load_run(record).lineage).close()
    (record / "segment-2" / "logs.bin").unlink()
    with pytest.raises(RecordError, match=r"logs\.bin is damaged: it is missing"):
        load_run(record)
    shutil.rmtree(record / "segment-1")
    with pytest.raises(RecordError, match="segment-1 is damaged: it is missing"):
        load_run(record)
    with pytest.raises(FileNotFoundError, match="holds no run"):
        load_run(record / "segment-2")


def test_a_folder_of_runs_points_to_one(record):
    with pytest.raises(FileNotFoundError, match="a run inside it, such as"):
        load_run(record.parent)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        load_run(record / "absent")


def test_a_writer_whose_folder_was_replaced_leaves_the_new_run_alone(tmp_path):
    with closing(RecordWriter.create(tmp_path / "run", {}, "old")) as old:
        shutil.rmtree(tmp_path / "run")
        with closing(RecordWriter.create(tmp_path / "run", {}, "new")) as new:
            record_steps(new, 1, 3)
        with pytest.warns(RuntimeWarning, match="deleted or moved"):
            old.write_window({"first_step": 1, "step": 500})
    assert count_entries(tmp_path / "run") == 15


@pytest.mark.parametrize("use", [load_run, check_writable])
def test_a_newer_format_asks_for_an_upgrade(record, use):
    (record / "run.json").write_text('{"format": 2}')
    with pytest.raises(RecordError, match=r"run\.json is of format 2.*Upgrade"):
        use(record)


class Disk:
    """Stands in for os.write: takes `free` more bytes, the last of them in a short write."""

    def __init__(self, monkeypatch, free):
        self.free, self._write = free, os.write
        monkeypatch.setattr(os, "write", self.write)

    def write(self, descriptor, data):
        if not self.free:
            raise OSError(errno.ENOSPC, "No space left on device")
        written = self._write(descriptor, data[: self.free])
        self.free -= written
        return written


@pytest.mark.parametrize("free", range(0, 280, 13))
def test_a_full_disk_warns_once_and_nothing_is_lost_if_space_returns(tmp_path, monkeypatch, free):
    with closing(RecordWriter.create(tmp_path, {}, "id")) as writer:
        disk = Disk(monkeypatch, free)
        with pytest.warns(RuntimeWarning, match="No space left") as caught:
            record_steps(writer, 1, 5)
        assert len(caught) == 1
        assert count_entries(tmp_path) < 25
        disk.free = 10**6
        record_steps(writer, 6, 6)
        assert count_entries(tmp_path) == 30


def test_a_long_outage_costs_rows_and_not_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(appender, "BACKLOG_LIMIT", 10_000)
    with closing(RecordWriter.create(tmp_path, {}, "id")) as writer:
        disk = Disk(monkeypatch, free=0)
        with pytest.warns(RuntimeWarning):
            record_steps(writer, 1, 1)
        assert memory_kept_by(lambda: record_steps(writer, 2, 1000)) < 50_000
        writer.write_steps({"step": [1001], "new": [0.0]})
        writer.write_logs("late", [1001], [0.0])
        disk.free = 10**6
        writer.write_steps({"step": [1002], "new": [1.0]})
        writer.write_logs("late", [1002], [2.0])
    steps = load_run(tmp_path).steps
    assert_array_equal(steps["step"][:3], [1, 2, 3])
    assert steps["step"][-2] < 1000
    assert (steps["step"][-1], steps["new"][-1], steps["late"][-1]) == (1002, 1.0, 2.0)


def test_memory_does_not_grow_with_steps(tmp_path):
    with closing(RecordWriter.create(tmp_path, {}, "id")) as writer:
        record_steps(writer, 1, 1)
        assert memory_kept_by(lambda: record_steps(writer, 2, 1000)) < 20_000


def memory_kept_by(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
