"""`nearone study` from end to end, on a user's own workload."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
from playwright.sync_api import sync_playwright

from nearone.cli import main
from nearone.report.study import summary, write_html
from nearone.study import Design, run_study
from nearone.study.intervals import compare
from nearone.trials import Runner
from nearone.workloads import load_workload

NAME = "</script><img src=x><b>&amp;"
# Its inputs end in a zero, so one weight never has a gradient and v* = 0.
SOURCE = f"""
import torch, nearone
inputs = torch.randn(64, 3) * torch.tensor([1.0, 1.0, 0.0])
data = torch.utils.data.TensorDataset(inputs, inputs[:, :1] * 3 + torch.randn(64, 1))
line = nearone.Workload(
    lambda: torch.nn.Linear(3, 1, bias=False),
    torch.utils.data.TensorDataset(*data[:48]),
    lambda model, batch: torch.nn.functional.mse_loss(model(batch[0]), batch[1]),
    validation=torch.utils.data.TensorDataset(*data[48:]),
    name={NAME!r},
)
"""
SIZES = {"steps": 32, "batch_size": 4, "seeds": 2, "tuning_seeds": 1, "full_gradients": 4}


def test_a_whole_study(tmp_path, capsys):
    """One test, since each xdist worker with a part of it would run the study again."""
    (tmp_path / "mine.py").write_text(SOURCE)
    name, cache, page = f"{tmp_path}/mine.py:line", tmp_path / "trials", tmp_path / "out/study.html"
    words = ["study", name, "--jobs=1", "--quiet", f"--cache={cache}", f"--out={page}"]
    assert main(words + [f"--{key.replace('_', '-')}={size}" for key, size in SIZES.items()]) == 0

    workload, runner = load_workload(name), Runner(cache=cache, progress=False)
    study = run_study(workload, Design(**SIZES), runner)
    assert runner.trials_run == 0
    assert study.runs == len(list(cache.iterdir()))
    assert capsys.readouterr().out.startswith(summary(study))
    check_results(study, workload)
    check_report_of_divergence(study, tmp_path / "diverged.html")
    check_page(study, page)


def check_results(study, workload):
    inputs, targets = workload.dataset.tensors
    best = inputs.pinverse() @ targets
    assert study.reference.weights[0][0, :2].tolist() == pytest.approx(best[:2, 0], abs=0.15)

    changes = {change.name: change for change in study.changes}
    assert len({change.claim for change in study.changes}) == 6
    assert changes["α → α/10"].on_loss == "contradicted"  # too few steps to arrive
    slow = changes["β1 0.9 → 0.999"].effects["momentum"]
    assert slow.after.value < slow.before.value / 10  # m has not had time to grow
    same_samples = changes["b 4 → 32, equal samples"].after
    assert same_samples.steps * same_samples.batch_size == 32 * 4

    assert [check.curves["momentum"].verdict for check in study.theorems] == ["infinite"] * 6
    assert "v* = 0" in summary(study)
    methods = {method.name: method for method in study.optimizers}
    assert len(methods) == 15
    assert methods["Adam"].training.after == changes["α → α/10"].effects["training loss"].before
    assert methods["SGD"].training.before == methods["Adam, linear decay"].training.after


def check_report_of_divergence(study, file):
    lost = compare([1.0, 2.0], [float("inf")] * 2)
    diverged = replace(
        study,
        changes=[replace(c, effects=dict.fromkeys(c.effects, lost)) for c in study.changes],
        theorems=[replace(check, constants=None, curves={}) for check in study.theorems],
        reference=replace(study.reference, gradient_norm=study.reference.start_gradient_norm),
    )
    assert "! θ* is far" in summary(diverged)
    assert "! θ* is far" not in summary(study)
    assert "! A run diverged under Theorems 3.1" in summary(diverged)
    write_html(diverged, file)
    assert "worse: diverged runs 0 → 2" in file.read_text("utf-8")


def check_page(study, file):
    if (executable := shutil.which("chromium")) is None:
        (pytest.fail if "CI" in os.environ else pytest.skip)("No Chromium on PATH")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=executable).new_page(offline=True)
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(file.as_uri())
        page.wait_for_selector("body[data-drawn]")
        assert errors == []
        assert page.locator("article h2").inner_text() == f"Study of {NAME}"
        assert page.locator("img, main b").count() == 0
        assert page.locator("figure").count() >= 10
        assert page.locator("figure", has_not=page.locator(".scatterlayer path[d]")).count() == 0
        verdicts = page.locator("table").first.locator("td:nth-child(4)").all_inner_texts()
        assert verdicts == [change.on_loss for change in study.changes]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--seeds=1"], "seeds must be a whole number, at least 2"),
        (["--steps=5"], "steps must be a whole number, at least 32"),
        (["--out", __file__], "not one of nearone's reports"),
        (["nothing"], "There is no workload 'nothing'"),
    ],
)
def test_bad_input_is_named(words, message, capsys):
    assert main(["study", *words]) == 1
    assert message in capsys.readouterr().err


def test_importing_nearone_loads_no_study():
    code = "import sys, nearone; print([name for name in sys.modules if 'study' in name])"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
