"""The page in headless Chromium."""

import math
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from nearone import diagnose
from nearone.report import advice as advice_report
from nearone.report import write_html

MARKUP = "</script><img src=x onerror=alert(1)><b>&amp;%{x}<!--"
PHONE = {"viewport": {"width": 390, "height": 800}, "has_touch": True, "is_mobile": True}


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    executable = next(found, None)
    if executable is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("No Chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def visit(browser):
    """Open a page, and check that it is drawn without a complaint or a request."""
    complaints, requests, pages = [], set(), []

    def open_page(file, **device):
        pages.append(page := browser.new_page(offline=True, **device))
        page.on("console", lambda line: line.type == "error" and complaints.append(line.text))
        page.on("pageerror", lambda error: complaints.append(error))
        page.on("request", lambda request: requests.add(request.url.replace(file.as_uri(), "")))
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-drawn]")
        marks = page.locator(".scatterlayer path[d], .heatmaplayer image")
        assert page.locator("figure", has_not=marks).all_inner_texts() == []
        return page

    yield open_page
    for page in pages:
        page.close()
    assert complaints == []
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [""]


@pytest.fixture
def show(visit, tmp_path):
    def open_report(*runs, **device):
        write_html(runs, tmp_path / "report.html")
        return visit(tmp_path / "report.html", **device)

    return open_report


def only_rates(columns):
    """Fewer charts are drawn sooner."""
    for name in columns.keys() - {"step", "lr/0"}:
        del columns[name]


def chart(page, title):
    return page.locator("figure", has=page.locator("h3", has_text=re.compile(f"^{title} [a-z]+$")))


def axis_range(figure, axis):
    return figure.locator(".chart").evaluate(f"chart => chart.layout.{axis}axis.range")


def test_the_first_screen_has_the_verdict_the_next_step_and_the_marked_loss(show, make_run):
    def diverge(logs, windows):
        logs["loss"][1][900:] += 30

    page = show(run := make_run(edit=diverge), viewport={"width": 1280, "height": 720})
    diagnosis, loss = diagnose(run), chart(page, "Loss")
    assert page.locator(".headline").inner_text() == "Broken: diverged at step 901"
    assert page.locator(".lead").inner_text() == f"Next: {diagnosis.next_step}"
    assert loss.locator(".shape-label-text").all_text_contents() == [
        finding.kind for finding in diagnosis.findings
    ]
    expect(loss.locator(".chart")).to_be_in_viewport(ratio=1)
    assert not re.search("descending|by noise|decaying", page.locator("main").inner_text(), re.I)
    sections = ["Schedules", "Norms", "Layers", "Measures", "Bounds"]
    assert page.locator("section h2").all_inner_texts() == sections
    labels = page.locator("figure h3 .label").all_inner_texts()
    assert len(labels) == page.locator("figure").count()
    assert set(labels) == {"exact", "bound"}
    table = page.locator(".bound-table").inner_text()
    assert "needs Condition (1.9)" in table
    assert "v* is zero" in table
    ticks = page.locator(".xtick text, .ytick text, .cbaxis text").all_text_contents()
    assert [tick for tick in ticks if re.search(r"\d[x×]10|10\u200b", tick)] == []


def test_zooming_shows_every_step_and_the_y_axis_follows(show, make_run):
    run = make_run(steps=100_000, level="basic", window=50_000, edit_columns=only_rates)
    loss = chart(page := show(run), "Loss")
    assert loss.locator(".label").inner_text() == "exact"
    box = loss.locator(".nsewdrag").bounding_box()
    for _ in range(3):
        before = axis_range(loss, "x")
        page.mouse.move(box["x"] + 0.50 * box["width"], box["y"] + 50)
        page.mouse.down()
        page.mouse.move(box["x"] + 0.56 * box["width"], box["y"] + 50, steps=3)
        page.mouse.up()
        assert axis_range(loss, "x") != before
    first, last = axis_range(loss, "x")
    steps = list(range(math.ceil(first), math.ceil(last)))
    values = run.steps["loss"][steps[0] - 1 : steps[-1]]
    [drawn] = loss.locator(".chart").evaluate("chart => chart.data.map(({x, y}) => [x, y])")
    assert 15 < len(steps) < 30
    assert drawn[0][1:-1] == steps
    assert drawn[1][1:-1] == pytest.approx(values, rel=1e-6)
    low, high = axis_range(loss, "y")
    assert 0.8 * values.min() < low < values.min() < values.max() < high < 1.2 * values.max()
    page.wait_for_timeout(400)  # or Plotly counts the last drag as a click of the pair
    page.mouse.dblclick(box["x"] + 50, box["y"] + 50, delay=20)
    assert axis_range(loss, "x")[1] > 100_000
    with page.expect_download() as download:
        loss.get_by_text("PNG").click()
    assert download.value.suggested_filename == "Loss.png"


def test_values_are_read_and_tables_sorted_by_keyboard(show, make_run):
    def edit(logs, windows):
        windows[-1]["layers"] |= {"weight_norm": [1, 1, 1, 1], "update_norm": [2e-5, 1200, 0.3, 9]}
        windows[0]["layers"]["gradient_norm"][1] = 0.000513

    page = show(run := make_run(edit=edit, edit_columns=only_rates))

    def read(title, *keys):
        for key in keys:
            chart(page, title).locator(".chart").press(key)
        return chart(page, title).locator("output").inner_text()

    assert read("Loss", "End", "ArrowLeft") == f"Loss, step 999: {run.steps['loss'][998]:.6g}"
    read("Loss", "+", "+", "Home")
    assert axis_range(chart(page, "Loss"), "x")[1] < 100
    assert read("Bounds on the gradient measure", "Home", "ArrowDown") == "bound, sharp: 0.75"
    reading = read("Gradient norm", "Home", "ArrowDown")
    assert reading == "block.attention.weight, steps 1 to 100: 0.000513"
    heatmap = chart(page, "Gradient norm").locator(".nsewdrag")
    heatmap.hover(position={"x": 5, "y": 0.375 * heatmap.bounding_box()["height"]}, force=True)
    expect(page.locator(".hovertext")).to_contain_text(": 0.000513")

    table = page.locator("details", has_text="Every tensor over")
    table.locator("summary").press("Enter")
    descending = ["1,200", "9", "0.3", "2e-05"]
    for expected in descending, descending[::-1]:
        table.get_by_role("button", name="Update over weight").press("Enter")
        assert table.locator("td:nth-child(5)").all_inner_texts() == expected


def test_on_a_phone_a_swipe_scrolls_and_nothing_is_covered_or_off_screen(show, make_run):
    page = show(make_run(steps=300, edit_columns=only_rates), **PHONE)
    loss = chart(page, "Loss")
    before, box = axis_range(loss, "x"), loss.locator(".chart").bounding_box()
    assert loss.locator(".tools").bounding_box()["y"] + 32 <= box["y"]
    assert page.locator(".modebar").count() == 0
    loss.get_by_label("Zoom in").tap()
    assert axis_range(loss, "x") != before
    loss.get_by_text("Reset").tap()

    touch = page.context.new_cdp_session(page)
    for index in range(10):
        points = [{"x": 150 + 4 * index, "y": box["y"] + 200 - 15 * index}]
        kind = "touchMove" if index else "touchStart"
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    assert page.evaluate("scrollY") > 50
    assert axis_range(loss, "x") == before
    edges = "cells => cells.map(cell => cell.getBoundingClientRect().right)"
    assert max(page.locator("td, th, figure, article").evaluate_all(edges)) <= 390


def test_the_dark_theme_reaches_the_charts_and_follows_a_change(show, make_run):
    page = show(make_run(steps=20, level="basic", edit_columns=only_rates), color_scheme="dark")

    def brightness(selector, style):
        colour = page.locator(selector).first.evaluate(f"each => getComputedStyle(each).{style}")
        return sum(map(int, re.findall(r"\d+", colour)[:3])) / 3

    assert brightness("body", "backgroundColor") < 50 > brightness(".main-svg", "backgroundColor")
    assert brightness("body", "color") > 150 < brightness(".xtick text", "fill")
    page.emulate_media(color_scheme="light")
    expect(page.locator(".main-svg").first).to_have_css("background-color", "rgb(255, 255, 255)")
    assert brightness(".xtick text", "fill") < 110


def test_heatmaps_show_where_a_nan_struck(show, make_run):
    def spoil(logs, windows):
        windows[-1]["phase"] = "non-finite"
        for norm in "weight_norm", "gradient_norm", "update_norm", "moved":
            windows[-1]["layers"][norm] = [math.nan] * 4
        windows[-1]["layers"]["moved"][0] = 0.0  # frozen

    page = show(make_run(steps=200, level="basic", edit=spoil, edit_columns=only_rates))
    for title in "Gradient norm", "Update over weight":
        finite, red = chart(page, title).locator(".chart").evaluate("c => c.data.map(t => t.z)")
        assert None not in [row[0] for row in finite]
        assert red == [[None, None]] + [[None, 1]] * 3
    assert page.locator("summary", has_text="Every tensor over steps 1 to 100").count() == 1


def test_a_watched_page_refreshes_and_keeps_the_readers_place(visit, make_run, tmp_path):
    early, late = (
        make_run(f"{n}/run", steps=n, level="basic", edit_columns=only_rates) for n in (200, 300)
    )
    write_html(early, file := tmp_path / "report.html", refresh=60)
    page = visit(file)
    page.clock.install()
    chart(page, "Loss").locator(".chart").press("+")
    zoom = axis_range(chart(page, "Loss"), "x")
    page.locator("summary", has_text="Every tensor").press("Enter")
    page.get_by_role("button", name="Moved").press("Enter")
    page.evaluate("scrollTo(0, 700)")
    write_html(late, file)
    with page.expect_navigation():
        page.clock.fast_forward(61_000)
    expect(page.locator(".description")).to_contain_text("steps 1 to 300")
    page.wait_for_selector("body[data-drawn]:not([data-refresh])")
    assert page.evaluate("scrollY") == 700
    assert axis_range(chart(page, "Loss"), "x") == zoom
    expect(page.locator("th[aria-sort=descending]")).to_be_visible()


def test_advice_leads_with_the_rate_and_its_code_can_be_copied(visit, advice, tmp_path):
    advice_report.write_html(advice, "mine", tmp_path / "advice.html")
    page = visit(tmp_path / "advice.html", permissions=["clipboard-read", "clipboard-write"])
    assert page.locator(".headline").inner_text() == "Learning rate 0.003"
    expect(page.locator(".headline")).to_have_css("font-size", "24px")
    assert page.locator(".lead").inner_text().startswith("Warm up over 50 steps")
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button")).to_have_text("Copied")
    assert page.evaluate("navigator.clipboard.readText()") == advice.code


def test_unlike_runs_overlay(show, make_run):
    def blow_up(logs, windows):
        logs["loss"][1][200:] = math.inf
        windows[-1].update(phase="non-finite", gradient_measure=math.nan, standard_error=math.inf)
        windows[-1]["layers"].update(weight_norm=[math.inf, 0, 0, 1], update_norm=[math.inf] * 4)

    events = [{"step": 201, "kind": "non-finite gradient", "tensor": None}]
    page = show(
        make_run("a/run", edit_columns=only_rates),
        make_run("b/run", steps=250, level="basic", events=events, edit=blow_up),
        make_run("one", steps=1, level="basic"),
        make_run("empty", steps=0),
    )
    loss = page.locator("figure").first
    assert loss.locator(".legendtext").all_text_contents() == ["a/run", "b/run", "one"]
    assert loss.locator(".shape-label-text").all_text_contents() == ["b/run: non-finite"]
    assert page.locator("article h2").first.inner_text() == "Comparison"
    assert page.locator("article").count() == 5
    loss.locator(".legendtoggle").first.click()
    expect(loss.locator(".scatterlayer .trace")).to_have_count(2)
    expect(page.locator("details", has_text="Settings that differ")).to_contain_text("250")


def test_markup_in_names_stays_text(show, make_run):
    def log(logs, windows):
        logs[MARKUP + "\x1b\ud800"] = [1, 2], [1.0, 2.0]

    name, layer = "a &lt; b", "<b>x</b></script>"
    events = [{"step": 1, "kind": "non-finite gradient", "tensor": MARKUP}]
    events[0]["layers"] = {"name": [layer, MARKUP], "gradient_norm": [1.0, math.nan]}
    page = show(
        make_run(
            name,
            2,
            "basic",
            layers=[layer, MARKUP],
            events=events,
            edit=log,
            edit_columns=only_rates,
        ),
        make_run("plain", steps=0),
    )
    assert page.locator("img, main b").count() == 0
    assert page.title().startswith(name)
    assert MARKUP in page.locator("article").nth(1).inner_text()
    assert MARKUP + r"\x1b\ud800 exact" in page.locator("h3").all_text_contents()
    assert name in page.locator(".legendtext").all_text_contents()
    assert layer in page.locator(".ytick text").all_text_contents()
    assert MARKUP in page.locator("td").all_text_contents()
