"""The page in headless Chromium."""

import math
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from nearone.report import write_html

MARKUP = "</script><img src=x onerror=alert(1)><b>&amp;%{x}<!--"


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    executable = next(found, None)
    if executable is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("No Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def show(browser, tmp_path):
    """Open the report on some runs, and check that it is drawn without a complaint or a request."""
    page, file = browser.new_page(offline=True), tmp_path / "report.html"
    complaints, requests = [], []
    page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
    page.on("pageerror", lambda error: complaints.append(error))
    page.on("request", lambda request: requests.append(request.url))

    def open_report(*runs):
        write_html(runs, file)
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-drawn]")
        marks = page.locator(".scatterlayer path[d], .heatmaplayer image")
        assert page.locator("figure", has_not=marks).all_inner_texts() == []
        return page

    yield open_report
    page.close()
    assert complaints == []
    assert [url for url in requests if not url.startswith("data:")] == [file.as_uri()]


def test_one_run_is_drawn_and_labelled(show, make_run):
    page = show(make_run())
    assert "Held up by noise" in page.locator("article").inner_text()
    assert page.locator("section h2").count() == 6
    labels = page.locator("figure h3 .label").all_inner_texts()
    assert len(labels) == page.locator("figure").count()
    assert set(labels) == {"exact", "estimate", "bound"}
    table = page.locator(".bound-table").inner_text()
    assert "needs Condition (1.9)" in table
    assert "v* is zero" in table


def test_unlike_runs_overlay(show, make_run):
    def blow_up(logs, windows):
        logs["loss"][1][200:] = math.inf
        windows[-1].update(phase="non-finite", gradient_measure=math.nan, standard_error=math.inf)
        windows[-1]["layers"].update(weight_norm=[math.inf, 0, 0, 1], update_norm=[math.inf] * 4)

    events = [{"step": 201, "kind": "non-finite gradient", "tensor": None}]
    page = show(
        make_run("a/run"),
        make_run("b/run", steps=250, level="basic", events=events, edit=blow_up),
        make_run("one", steps=1),
        make_run("empty", steps=0),
    )
    loss = page.locator("figure").first
    assert loss.locator(".legendtext").all_text_contents() == ["a/run", "b/run", "one"]
    assert loss.locator(".shapelayer path").count() == 1
    assert page.locator("article").count() == 4


def test_markup_in_names_stays_text(show, make_run):
    def log(logs, windows):
        logs[MARKUP + "\x1b\ud800"] = [1, 2], [1.0, 2.0]

    name, layer = "a &lt; b", "<b>x</b></script>"
    events = [{"step": 1, "kind": "non-finite gradient", "tensor": MARKUP}]
    page = show(
        make_run(name, steps=2, level="basic", layers=[layer, MARKUP], events=events, edit=log),
        make_run("plain", steps=0),
    )
    assert page.locator("img, main b").count() == 0
    assert page.title().startswith(name)
    assert MARKUP in page.locator("article").first.inner_text()
    assert MARKUP + r"\x1b\ud800 exact" in page.locator("h3").all_text_contents()
    assert name in page.locator(".legendtext").all_text_contents()
    assert layer in page.locator(".ytick text").all_text_contents()
    assert MARKUP in page.locator("td").all_text_contents()
