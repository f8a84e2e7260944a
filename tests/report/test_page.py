"""The page as a file, and the command that writes it."""

import argparse
import json
import math
import re
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from nearone.cli import report as command
from nearone.record import RecordWriter, load_run
from nearone.report import write_html
from nearone.report.downsampling import extremes, means
from nearone.report.packing import narrowed, pack, unpack


def figures(page):
    text = page.read_text(encoding="utf-8")
    pattern = r'<h3>([^<]*) <span.*?application/json">(.*?)</script>'
    return {title: json.loads(data) for title, data in re.findall(pattern, text, re.DOTALL)}


def labels(page):
    return dict(re.findall(r'<h3>([^<]*) <span class="label (\w+)', page.read_text("utf-8")))


def cells(figure):
    [trace] = figure["data"]
    return unpack(trace["cells"]).reshape(len(trace["y"]), -1)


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
    loss = drawn["Loss"]["data"][0]["packed"]
    assert (1235, 77.0) in zip(unpack(loss["x"]), unpack(loss["y"]), strict=True)
    assert cells(drawn["Gradient norm"])[5].max() == 1e9


@pytest.mark.parametrize("values", [[0.1, 7.3], [1e-60, 1], [1e300, 1], [1 - 1e-9, 1 - 2e-9]])
def test_packing_blurs_no_value(values):
    back = unpack(pack(narrowed(np.array(values))))
    assert back == pytest.approx(values, rel=1e-6, abs=0)
    assert back[1] - back[0] == pytest.approx(values[1] - values[0], rel=1e-4, abs=0)


def test_what_is_thinned_says_so_and_is_not_labelled_exact(make_run, tmp_path):
    def log(logs, windows):
        logs["loss"][1][54_321] = 77.0
        logs["sparse"] = logs["loss"][0][::100], logs["loss"][1][::100]

    layers, page = [f"layer {n}" for n in range(1100)], tmp_path / "page.html"
    write_html(make_run(steps=100_001, level="basic", window=1000, layers=layers, edit=log), page)
    found = [labels(page)[title] for title in ("Loss", "sparse", "Gradient norm")]
    assert found == ["thinned", "exact", "thinned"]
    assert "lowest and highest of every 11 or fewer" in page.read_text("utf-8")
    assert "largest of up to 2 windows" in page.read_text("utf-8")
    loss = figures(page)["Loss"]["data"][0]["packed"]
    assert (54_322, 77.0) in zip(unpack(loss["x"]), unpack(loss["y"]), strict=True)


def test_equal_lines_show_around_each_other_and_heatmaps_share_a_scale(make_run, tmp_path):
    def amplify(logs, windows):
        windows[0]["layers"]["gradient_norm"][0] = 100.0
        logs["loss"][1][:] += 1

    write_html([make_run("a"), make_run("b", edit=amplify)], tmp_path / "page.html")
    drawn = figures(tmp_path / "page.html")
    under, over = (trace["line"]["width"] for trace in drawn["β1"]["data"])
    assert under >= over + 2
    assert {trace["line"]["width"] for trace in drawn["Loss"]["data"]} == {over}
    maps = [drawn[f"Gradient norm: {name}"]["data"][0] for name in "ab"]
    assert [(each["zmin"], each["zmax"]) for each in maps] == [(maps[0]["zmin"], 2)] * 2


def test_each_bound_has_its_own_colour(make_run, tmp_path):
    def add_all(logs, windows):
        names = [*(f"theorem 3.{n}" for n in range(1, 7)), "general", "lean", "sharp", "plain"]
        for window in windows:
            window["run"]["bounds"] = [window["run"]["bounds"][-1] | {"name": n} for n in names]

    write_html(make_run(edit=add_all), tmp_path / "page.html")
    lines = figures(tmp_path / "page.html")["The gradient measure and its bounds over time"]["data"]
    assert len({line["line"]["color"] for line in lines}) == len(lines) == 11


def test_a_clipped_run_shows_both_norms_and_each_tensor_at_an_event(make_run, tmp_path):
    def clip(columns):
        columns["unclipped_gradient_norm"] = columns["gradient_norm"]
        columns["gradient_norm"] = np.minimum(columns["gradient_norm"], 0.1)

    layers = {"name": ["w", "b"], "gradient_norm": [4321.0, math.nan]}
    events = [
        {"step": 3, "kind": "skipped step", "tensor": None},
        {"step": 70, "kind": "gradient spike", "tensor": "w", "layers": layers},
    ]
    write_html(make_run(events=events, edit_columns=clip), page := tmp_path / "page.html")
    names = [line["name"] for line in figures(page)["Gradient norm ‖g‖"]["data"]]
    assert names == ["before clipping", "after clipping"]
    assert re.search("gradient spike of step 70.*>4,321<", page.read_text("utf-8"), re.S)


def test_a_run_of_torchs_optimizer_that_ends_in_bare_rows(make_run, tmp_path):
    def strip(columns):
        for name in list(columns):
            if name.startswith(("beta", "momentum", "min_v", "step_term")):
                del columns[name]
            elif not name.startswith(("step", "time", "lr/")):
                columns[name][-30:] = np.nan

    def edit(logs, windows):
        for window in windows:
            window["momentum_measure"] = None
        windows[3]["whole"] = False

    assert report(make_run(level="basic", edit=edit, edit_columns=strip).path) == 0
    drawn = figures(tmp_path / "run" / "report.html")
    assert not drawn.keys() & {"β1", "Momentum norm ‖m‖", "Step term"}
    assert len(unpack(drawn["Gradient norm ‖g‖"]["data"][0]["packed"]["y"])) == 970


def test_without_a_loss_the_page_opens_on_the_gradient(make_run, tmp_path):
    write_html(make_run(edit=lambda logs, _: logs.clear()), tmp_path / "page.html")
    assert next(iter(figures(tmp_path / "page.html"))) == "Size of the gradient"


def test_validation_losses_share_the_first_chart(make_run, tmp_path):
    def log(logs, windows):
        logs.update(eval_loss=([1, 2], [2.0, 1.0]), accuracy=([1, 2], [0.1, 0.2]))

    write_html(make_run(edit=log), tmp_path / "page.html")
    drawn = figures(tmp_path / "page.html")
    assert list(drawn)[:2] == ["Loss", "accuracy"]
    assert [line["name"] for line in drawn["Loss"]["data"]] == ["loss", "eval_loss"]


def test_a_record_whose_windows_lack_most_keys(tmp_path):
    assert report(Path(__file__).parents[1] / "record/format_1", "--out", tmp_path / "a.html") == 0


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
    scales = [drawn[name]["layout"]["yaxis"]["type"] for name in ("Loss", "positive")]
    assert scales == ["linear", "log"]


def test_the_command_prints_the_summary_and_writes_the_page(make_run, tmp_path, capsys):
    first, second = make_run("first", steps=200), make_run("second", steps=0)
    assert report(first.path, second.path) == 0
    assert re.search(r"first: AdamW.*second: AdamW.*report\.html", capsys.readouterr().out, re.S)
    assert "Loss" in figures(first.path / "report.html")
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
    assert labels(tmp_path / "page.html")["Learning rate α"] == "thinned"
