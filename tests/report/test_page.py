"""The page as a file, and the command that writes it."""

import argparse
import json
import re
from contextlib import closing

import numpy as np
import pytest

from nearone.cli import report as command
from nearone.record import RecordWriter, load_run
from nearone.report import write_html
from nearone.report.downsampling import extremes, means


def figures(page):
    text = page.read_text(encoding="utf-8")
    pattern = r'<h3>([^<]*) <span.*?application/json">(.*?)</script>'
    return {title: json.loads(data) for title, data in re.findall(pattern, text, re.DOTALL)}


def report(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(map(str, arguments)))


@pytest.mark.parametrize("length", [1, 20, 21, 37, 1000])
def test_downsampling_keeps_a_spike_wherever_it_is(length):
    for position in range(length):
        for spike in (-9.0, 9.0):
            values = np.sin(np.arange(length))
            values[position] = spike
            kept = extremes(values, 20)
            assert {0, position, length - 1} <= set(kept)
            assert len(kept) <= 20


def test_local_means():
    assert means(np.array([1.0, 3, 5, 7, 9]), 2) == pytest.approx([2, 7])


def test_a_crowded_page_stays_small_and_keeps_its_spikes(make_run, tmp_path):
    def crowd(logs, windows):
        steps, loss = logs["loss"]
        logs.update({f"metric {n}": (steps, loss / (n + 1)) for n in range(200)})
        loss[1234] = 77.0
        windows[123]["layers"]["gradient_norm"][5] = 1e9

    layers = [f"layer {n}" for n in range(100)]
    write_html(make_run(steps=4000, window=10, layers=layers, edit=crowd), tmp_path / "page.html")
    assert (tmp_path / "page.html").stat().st_size < 10e6
    drawn = figures(tmp_path / "page.html")
    loss = drawn["loss"]["data"][0]
    assert len(loss["x"]) < 1000
    assert (1235, 77.0) in zip(loss["x"], loss["y"], strict=True)
    assert max(drawn["Gradient norm"]["data"][0]["z"][5]) == 9


def test_bounds_stand_beside_their_measured_values_on_a_log_scale(make_run, tmp_path):
    write_html(make_run(), tmp_path / "page.html")
    drawn = figures(tmp_path / "page.html")
    figure = drawn["Bounds on the gradient measure"]
    values = {trace.get("name"): trace["x"] for trace in figure["data"]}
    assert (values["bound"], values["measured"]) == ([0.75, 60, 4e4], [0.5] * 3)
    assert figure["layout"]["xaxis"]["type"] == "log"
    assert figure["layout"]["yaxis"]["ticktext"][0] == "<b>sharp</b> 1.5×<br>sharp major"
    assert [len(drawn[title]["data"]) for title in ("Learning rate α", "β1")] == [2, 1]


def test_a_negative_loss_is_never_put_on_a_log_scale(make_run, tmp_path):
    def log(logs, windows):
        logs.update(loss=([1, 2, 3], [1e3, 1, -1]), positive=([1, 2, 3], [1e3, 1, 0.1]))

    write_html(make_run(steps=3, edit=log), tmp_path / "page.html")
    drawn = figures(tmp_path / "page.html")
    scales = [drawn[name]["layout"]["yaxis"]["type"] for name in ("loss", "positive")]
    assert scales == ["linear", "log"]


def test_the_command_prints_the_summary_and_writes_the_page(make_run, tmp_path, capsys):
    first, second = make_run("first", steps=200), make_run("second", steps=0)
    assert report(first.path, second.path) == 0
    assert re.search(r"first: AdamW.*second: AdamW.*report\.html", capsys.readouterr().out, re.S)
    assert "loss" in figures(first.path / "report.html")
    assert report(second.path, "--out", tmp_path / "new" / "page.html") == 0
    assert figures(tmp_path / "new" / "page.html") == {}
    with pytest.raises(OSError, match="--out"):
        report(first.path, "--out", tmp_path)


@pytest.mark.parametrize(
    "name", ["run.json", "writer.lock", "segment-1/logs.bin", "segment-2/page.html"]
)
def test_the_page_never_lands_on_a_record(make_run, name):
    reported, other = make_run("reported", steps=3), make_run("other", steps=3)
    for run in (reported, other):
        with pytest.raises(ValueError, match="part of a run's record"):
            report(reported.path, "--out", run.path / name)
        assert len(load_run(run.path).steps["loss"]) == 3


def test_the_page_replaces_only_an_earlier_page(make_run, tmp_path):
    run, script = make_run(steps=3), tmp_path / "train.py"
    script.write_text("import torch")
    with pytest.raises(ValueError, match="not one of nearone's reports"):
        report(run.path, "--out", script)
    assert script.read_text() == "import torch"
    assert report(run.path) == report(run.path) == 0


def test_a_schedule_for_each_of_many_groups_is_sampled(tmp_path):
    with closing(RecordWriter.create(tmp_path / "run", {}, "id")) as writer:
        writer.write_steps({"step": [1]} | {f"lr/{group}": [group] for group in range(50)})
    write_html(load_run(tmp_path / "run"), tmp_path / "page.html")
    lines = figures(tmp_path / "page.html")["Learning rate α"]["data"]
    assert [line["name"] for line in lines] == [f"group {group}" for group in range(0, 50, 7)]
