import io
import json
import math
import re
import sys
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

import nearone
from nearone.cli import main
from nearone.trials import Result, Runner, Trial
from nearone.trials.sampling import batch_indices
from nearone.tuning.probes import Sweep
from nearone.workloads import load_workload

QUADRATIC = load_workload("quadratic")


class Landscape(Runner):
    """Answers from a formula of the workload and the trial, in place of training."""

    def __init__(self, loss):
        super().__init__()
        self.loss, self.samples = loss, 0

    def run(self, workload, trials, **_):
        results = []
        for trial in trials:
            loss = self.loss(workload, trial)
            status = "finished" if loss < math.inf else "diverged"
            results.append(Result(trial, status, trial.steps, ((trial.steps, loss),)))
            self.samples += trial.steps * trial.batch_size
        return results


def valley(best):
    return Landscape(lambda workload, trial: math.log(trial.lr / best) ** 2)


@pytest.mark.parametrize("best", [3e-7, 1e-4, 2e-3, 0.05, 40.0])
def test_it_widens_to_any_valley_within_one_runs_samples(best):
    runner = valley(best)
    advice = nearone.advise(QUADRATIC, 1010, 8, runner=runner)
    assert advice.lr == pytest.approx(0.7 * best, rel=0.05)
    assert advice.low < advice.lr < advice.high
    assert advice.samples_used == runner.samples <= 1010 * 8


@pytest.mark.parametrize(
    ("loss", "confidence", "note"),
    [
        (lambda t: math.log(t.lr / 0.01) ** 2, "high", "no validation set"),
        (lambda t: math.log(t.lr / 0.01 / 2**t.seed) ** 2, "medium", "seeds differ"),
        (lambda t: -t.lr if t.lr < 0.02 else math.inf, "medium", "diverged"),
        (lambda t: math.inf if t.lr == 0.002 else math.log(t.lr / 0.004) ** 2, "low", "at times"),
        (lambda t: 1 / t.lr, "low", "higher start"),
        (lambda t: t.lr, "low", "lower start"),
        (lambda t: 1.0, "low", "starting rate"),
    ],
)
def test_it_says_how_sure_it_is(loss, confidence, note):
    runner = Landscape(lambda workload, trial: loss(trial))
    advice = nearone.advise(QUADRATIC, 1000, 8, runner=runner)
    assert advice.confidence == confidence
    assert note in " ".join(advice.notes)
    assert loss(advice.trial) < math.inf
    assert advice.samples_used <= 8000


def test_the_optimum_is_the_parabolas_on_uneven_rates():
    trials = [Trial(lr=lr, steps=1, batch_size=1) for lr in (0.001, 0.004, 0.005, 0.1)]
    assert Sweep("", valley(0.003).run(None, trials)).optimum() == pytest.approx(0.003)


def final_loss(workload, trial):
    (result,) = Runner(progress=False).run(workload, [replace(trial, seed=9)])
    return result.loss


def test_real_advice_is_close_to_the_best_of_a_grid():
    advice = nearone.advise(QUADRATIC, 300, 16)
    grid = [final_loss(QUADRATIC, replace(advice.trial, lr=1e-3 * 4**k)) for k in range(6)]
    assert grid[0] - final_loss(QUADRATIC, advice.trial) > 0.98 * (grid[0] - min(grid))
    assert (advice.betas, advice.judged_on) == ((0.9, 0.999), "training")


def test_a_run_that_would_overfit_gets_a_lower_rate():
    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(1200) % 2
    inputs = torch.randn(1200, 100, generator=generator) + 0.25 * (labels[:, None] - 0.5)
    workload = nearone.Workload(
        lambda: nn.Linear(100, 2),
        TensorDataset(inputs[:200], labels[:200]),
        lambda model, batch: nn.functional.cross_entropy(model(batch[0]), batch[1]),
        validation=TensorDataset(inputs[200:], labels[200:]),
    )
    advice = nearone.advise(workload, 600, 32)
    naive = replace(advice.trial, lr=0.7 * advice.sweeps[1].optimum())
    assert "overfitting" in advice.notes[-1]
    assert final_loss(workload, advice.trial) < 0.9 * final_loss(workload, naive)


@pytest.mark.parametrize("warmup", [0, 10])
@pytest.mark.parametrize("schedule", ["linear", "constant"])
def test_build_and_the_pasted_lines_follow_the_schedule(schedule, warmup):
    settings = {"optimizer": "AdamW", "betas": (0.8, 0.99), "keywords": {"weight_decay": 0.5}}
    advice = nearone.advise(
        QUADRATIC, 50, 8, schedule=schedule, warmup=warmup, runner=valley(0.01), **settings
    )
    pasted = {"nearone": nearone, "torch": torch, "model": nn.Linear(1, 1)}
    exec(advice.code, pasted)
    decay = torch.linspace(1, 0, 51 - warmup)[:-1].tolist()
    expected = [k / 10 for k in range(1, warmup + 1)]
    expected += decay if schedule == "linear" else [1] * len(decay)
    built = advice.build(pasted["model"].parameters())
    for optimizer, scheduler in built, (pasted["optimizer"], pasted["scheduler"]):
        (group,) = optimizer.param_groups
        assert type(optimizer) is nearone.AdamW
        assert (group["betas"], group["weight_decay"]) == ((0.8, 0.99), 0.5)
        for factor in expected:
            assert group["lr"] == pytest.approx(advice.lr * factor, rel=1e-5)
            optimizer.step()
            scheduler.step()
        torch.save(scheduler.state_dict(), checkpoint := io.BytesIO())
        scheduler.load_state_dict(torch.load(io.BytesIO(checkpoint.getvalue())))


@pytest.mark.parametrize(("optimizer", "growth"), [("Adam", 2), ("SGD", 4)])
def test_carrying_to_another_batch_size(optimizer, growth):
    advice = nearone.advise(QUADRATIC, 1000, 8, optimizer=optimizer, warmup=40, runner=valley(0.01))
    carried = advice.for_batch_size(32)
    assert carried.lr == pytest.approx(growth * advice.lr, rel=0.03)
    assert (carried.steps, carried.trial.warmup, carried.confidence) == (250, 10, "medium")
    assert advice.for_batch_size(1024).confidence == "low"


def first(count, spoilt=None):
    """The quadratic's first samples, of which one may be NaN."""
    noise = QUADRATIC.dataset.tensors[0][:count].clone()
    if spoilt is not None:
        noise[spoilt] = math.nan
    return TensorDataset(noise)


def test_a_bad_validation_sample_is_named_before_any_probe():
    runner = valley(0.01)
    held_out = Subset(first(20, spoilt=17), range(10, 20))
    with pytest.raises(ValueError, match=r"validation sample 17 \(before any split\)"):
        nearone.advise(replace(QUADRATIC, validation=held_out), 100, 8, runner=runner)
    assert runner.samples == 0


@pytest.mark.parametrize("what", ["loss", "gradient"])
def test_a_bad_training_sample_that_only_the_second_seed_meets_is_named(what):
    def loss(model, batch):
        clean = model(batch[0].nan_to_num())
        return clean + (0 * clean + 1 - batch[0].isnan().any().float()).sqrt()

    met = [
        set(next(batch_indices(200, Trial(lr=0, steps=1, batch_size=20, seed=seed))).tolist())
        for seed in range(2)
    ]
    bad = min(met[1] - met[0])
    workload = replace(QUADRATIC, dataset=first(200, bad), validation=first(8))
    workload = workload if what == "loss" else replace(workload, loss=loss)
    with pytest.raises(ValueError, match=f"{what} is not finite on training sample {bad},"):
        nearone.advise(workload, 100, 2, start=0.05, runner=Runner(progress=False))


def test_a_seed_that_diverges_at_one_step_whatever_the_rate_does_not_lower_the_advice():
    runner = Landscape(lambda _, t: math.inf if t.seed else math.log(t.lr / 0.004) ** 2)
    with pytest.raises(ValueError, match="after 100 steps, whatever its rate"):
        nearone.advise(QUADRATIC, 1000, 8, runner=runner)


def test_what_cannot_be_advised_on():
    broken = replace(QUADRATIC, loss=lambda model, batch: model(batch[0]) * math.nan)
    with pytest.raises(ValueError, match="not finite on every one of a batch"):
        nearone.advise(replace(broken, eval_batch_size=8, validation=first(8)), 100, 8)
    with pytest.raises(ValueError, match="Every probe diverged"):
        nearone.advise(QUADRATIC, 100, 8, runner=Landscape(lambda *_: math.inf))
    with pytest.raises(TypeError, match="load_workload"):
        nearone.advise("quadratic", 100, 8)
    with pytest.raises(ValueError, match="at least 20"):
        nearone.advise(QUADRATIC, 10, 8)
    with pytest.raises(ValueError, match="above 0"):
        nearone.advise(QUADRATIC, 100, 8, start=0)


OWN = """
import dataclasses
from nearone.workloads import load_workload

mine = dataclasses.replace(load_workload("quadratic"), name="<img src=x>")
raising = dataclasses.replace(mine, loss=lambda model, batch: int("x"))
"""


@pytest.fixture
def own(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(OWN)


@pytest.mark.usefixtures("own")
@pytest.mark.parametrize(
    ("out", "message"),
    [
        ("page.html", "own.py, line 6: invalid literal"),
        ("own.py/page.html", "Name another --out"),
        (".", "Name another --out"),
    ],
)
def test_the_command_checks_its_page_first_and_locates_an_error(out, message, capsys):
    assert main(["advise", "own.py:raising", "--out", out]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("own")
def test_the_command_draws_the_probes_and_resumes(tmp_path, capsys):
    command = ["advise", "own.py:mine", "--steps=200", "--jobs=1", "--carry-to=128"]
    assert main(command) == 0
    first = capsys.readouterr()
    assert main(command) == 0
    assert tuple(capsys.readouterr()) == (first.out, "")  # no progress, as nothing ran
    assert "Coarse sweep" in first.err
    assert "over 50 steps of 128 samples" in first.out

    page = (tmp_path / "runs" / "advice.html").read_text(encoding="utf-8")
    assert "<img src=x>" not in page
    assert "&lt;img src=x&gt;" in page
    figures = re.findall(r'<script type="application/json">(.*?)</script>', page)
    drawn = [rate for text in figures for line in json.loads(text)["data"] for rate in line["x"]]
    assert drawn == [float(rate) for rate in re.findall(r"seed \d  rate (\S+)", first.out)] != []


def test_the_command_names_a_missing_extra(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    assert main(["advise", "digits-mlp"]) == 1
    assert ".[datasets]" in capsys.readouterr().err
