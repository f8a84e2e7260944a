"""What the report says in words."""

import math
import re

import pytest

from nearone import diagnose
from nearone.record import load_run
from nearone.report import summary


def said(*runs):
    return " ".join(summary(runs).split())


def test_a_healthy_run_leads_with_its_verdict_and_ends_with_its_tightest_bound(make_run):
    text = said(run := make_run())
    assert text.startswith(
        "run: AdamW, 12,345 weights, steps 1 to 1,000, 10.0 s, full level "
        f"Healthy: nothing wrong was found. Next: {diagnose(run).next_step}"
    )
    assert 'gradient measure is "sharp": 0.75, 1.5 times the measured 0.5' in text
    assert text.endswith("dominant term is sharp major.")
    assert "Overfitting was not checked" in text
    assert "!" not in text
    assert "bound" not in said(make_run("basic", level="basic"))


def test_dead_layers_are_findings_and_frozen_ones_are_not(make_run):
    def spoil(logs, windows):
        windows[-1]["layers"]["gradient_norm"][:2] = 0.0, math.nan

    text = said(make_run(edit=spoil))
    assert re.search(r"! Dead layer\.[^!]* embedding.weight", text)
    assert "- Frozen or unused: block.attention.weight (" in text


def test_a_run_that_blows_up_in_an_unfinished_window_says_so_first(make_run):
    def blow_up(logs, windows):
        logs["loss"][1][1004:] = math.inf
        windows[-1]["phase"] = "non-finite"
        windows[-1]["layers"]["weight_norm"] = [math.nan] * 4

    events = [{"step": 1005, "kind": "non-finite gradient", "tensor": "head.weight"}]
    run = make_run(steps=1010, events=events, edit=blow_up)
    assert summary(run).split("\n")[1] == "  Broken: non-finite at step 1,005."
    assert not re.search("decay|descending|loss went", said(run), re.I)


def test_a_few_skipped_steps_raise_no_alarm(make_run):
    text = said(
        make_run(events=[{"step": n, "kind": "skipped step", "tensor": None} for n in (1, 2)])
    )
    assert "- 2 steps skipped, first at step 1." in text
    assert "!" not in text


@pytest.mark.parametrize(
    ("change", "expected"),
    [({"measured": -2.0}, "0.75, against the measured -2"), ({"value": None}, "No bound has")],
)
def test_bounds_without_a_ratio(make_run, change, expected):
    def edit(logs, windows):
        for bound in windows[-1]["run"]["bounds"]:
            bound.update(change)

    assert expected in said(make_run(edit=edit))


@pytest.mark.parametrize(
    ("steps", "values", "expected"),
    [
        ([10, 500], [-1.0, -3.0], "from -1 at step 10 to -3 at step 500"),
        ([7], [2.0], "The loss was 2 at step 7"),
        ([7], [math.nan], "non-finite at step 7"),
    ],
)
def test_sparse_negative_and_non_finite_losses(make_run, steps, values, expected):
    assert expected in said(make_run(edit=lambda logs, _: logs.update(loss=(steps, values))))


def test_runs_too_short_to_judge(make_run):
    assert "No step has been recorded" in said(make_run("empty", steps=0))
    assert "The rate was not judged" in said(make_run("one", steps=1))
    assert "Next: " in said(make_run("live", edit=lambda _, windows: windows.clear()))
    with pytest.raises(ValueError, match="at least one run"):
        summary([])


def test_equal_folder_names_are_told_apart(make_run):
    first, second = make_run("a/run", steps=1), make_run("b/run", steps=1)
    paragraphs = summary([first, second, first]).split("\n\n")[1:]
    assert [text.split(":")[0] for text in paragraphs] == ["a/run", "b/run", "a/run (3)"]


def test_names_cannot_steer_the_terminal(make_run):
    def kill(logs, windows):
        windows[-1]["layers"]["gradient_norm"][0] = 0.0

    text = summary(make_run("\x1b[1m", layers=["\x1b[2J\r\x9b\u202eβ", "b", "c"], edit=kill))
    assert r"\x1b[2J\r\x9b\u202eβ" in text
    assert text.replace("\n", "").isprintable()


def test_a_loss_that_turns_nan_is_flagged(make_run):
    logged = [1, 2, 2, 4, 5], [1.0, math.nan, 0.9, math.nan, math.nan]
    run = make_run(steps=5, edit=lambda logs, _: logs.update(loss=logged))
    assert "Broken: non-finite at step 4." in said(run)


def test_namesakes_are_told_apart(make_run):
    def rename(logs, windows):
        windows[-1]["layers"] |= {"name": list("wwbb"), "gradient_norm": [math.nan, 1, 1, math.nan]}

    text = said(make_run(steps=200, edit=rename))
    assert "Frozen or unused: w, b (2) (" in text


def test_steps_lost_from_the_end_of_the_record_are_counted(make_run):
    path = make_run(steps=200).path
    (path / "segment-1" / "steps-1.bin").unlink()
    assert "lacks 200 steps" in said(load_run(path))
