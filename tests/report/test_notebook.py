"""What a run, a diagnosis and advice show of themselves in a notebook."""

import html
import math
import re

import pytest

from nearone import diagnose


def test_a_run_shows_its_verdict_and_marked_loss_in_a_small_cell(make_run):
    def blow_up(logs, windows):
        logs["loss"][1][15_000:] = math.nan
        logs["val<b>loss"] = [10, 20], [2.0, 1.0]

    run = make_run("<i>", steps=20_000, level="basic", edit=blow_up)
    for shown in run, diagnose(run):
        cell = shown._repr_html_()
        assert "Broken: non-finite at step 15,001" in cell
        assert diagnose(run).next_step in html.unescape(cell)
        assert not re.search("<(script|style|b|i)>", cell)
        assert len(cell) < 20_000
    assert run._repr_html_().count("<polyline") == 2
    assert ">non-finite</text>" in run._repr_html_()


@pytest.mark.parametrize("losses", [[], [1.0], [0.0, 0.0], [-1.0, 1e300], [1e-300, 1e300]])
def test_any_loss_can_be_sketched(make_run, losses):
    def log(logs, windows):
        logs["loss"] = range(1, len(losses) + 1), losses

    cell = make_run(steps=len(losses), edit=log)._repr_html_()
    points = re.findall(r'points="([^"]*)"', cell)
    assert len(points) == bool(losses)
    assert not re.search("nan|inf", "".join(points))


def test_advice_shows_its_rate_and_code(advice):
    cell = advice._repr_html_()
    assert "Learning rate 0.003" in cell
    assert advice.code in html.unescape(cell)
    assert "A &lt;b&gt;note" in cell
