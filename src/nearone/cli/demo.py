"""`nearone demo`: the same training with nearone's AdamW and with torch's, and its report."""

import argparse
import copy
import time
from pathlib import Path
from statistics import fmean, median

import torch
from torch import Tensor
from tqdm import trange

import nearone
from nearone import report
from nearone.record import holds_run
from nearone.report.page import check_destination
from nearone.report.run.bounds import tightest_bound
from nearone.report.text import bullet
from nearone.workloads.synthetic import NoisyQuadratic
from nearone.workloads.text import (
    CONTEXT,
    Characters,
    CharTransformer,
    next_character_loss,
    python_documentation,
)

BATCH_SIZE, LR = 16, 3e-3
TIMED_STEPS = 100
THEOREM_RATES = {"theorem-3.3": 0.01, "theorem-3.6": 0.3}


class TimedTraining:
    """A model with its optimizer, and how its steps went."""

    def __init__(self, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self.model, self.optimizer = model, optimizer
        self.losses: list[float] = []
        self.step_times: list[float] = []
        self.iteration_times: list[float] = []

    def train_on(self, batch: tuple[Tensor, ...]) -> None:
        start = time.perf_counter()
        self.optimizer.zero_grad()
        loss = next_character_loss(self.model, batch)
        loss.backward()
        stepping = time.perf_counter()
        self.optimizer.step()
        end = time.perf_counter()
        self.losses.append(loss.item())
        self.step_times.append(end - stepping)
        self.iteration_times.append(end - start)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--out", type=Path, metavar="DIR", help="default: a new one in runs/")


def run(arguments: argparse.Namespace) -> int:
    if arguments.steps < 1:
        raise ValueError(f"--steps must be at least 1, got {arguments.steps}.")
    folder = arguments.out or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S"))
    if any(holds_run(folder / name) for name in ("transformer", *THEOREM_RATES)):
        raise FileExistsError(f"{folder} already holds a demo's runs. Choose another --out.")
    page, theorems = folder / "report.html", folder / "theorems.html"
    check_destination(page)
    check_destination(theorems)
    torch.manual_seed(0)
    comparison = train_transformer(folder / "transformer", arguments.steps)
    for name, lr in THEOREM_RATES.items():
        train_quadratic(folder / name, name.removeprefix("theorem-"), lr, arguments.steps)

    transformer = nearone.load_run(folder / "transformer")
    quadratics = {name: nearone.load_run(folder / name) for name in THEOREM_RATES}
    report.write_html(transformer, page)
    report.write_html(list(quadratics.values()), theorems)
    print(report.summary(transformer), f"Open {page}", "", comparison, "", sep="\n")
    print("The paper's theorems are infinite on a transformer. On a noisy quadratic:")
    for name, quadratic in quadratics.items():
        print(bullet(f"{name}: {' '.join(tightest_bound(quadratic))}", False, indent="  "))
    print(f"Open {theorems}")
    return 0


def train_transformer(path: Path, steps: int) -> str:
    """Returns a table of the two optimizers' losses and times."""
    data = Characters(python_documentation(), CONTEXT)
    model = CharTransformer(len(data.alphabet), CONTEXT)
    twin = copy.deepcopy(model)
    ours = TimedTraining(model, nearone.AdamW(model.parameters(), lr=LR))
    theirs = TimedTraining(twin, torch.optim.AdamW(twin.parameters(), lr=LR))

    def train_both() -> None:
        batch = data[torch.randint(len(data), (BATCH_SIZE,))]
        ours.train_on(batch)
        theirs.train_on(batch)

    with nearone.Monitor(ours.optimizer, path, level="full", model=model) as monitor:
        progress = trange(steps, desc="Training with nearone and with torch", unit="step")
        for _ in progress:
            train_both()
            monitor.log(loss=ours.losses[-1])
            progress.set_postfix_str(f"loss {ours.losses[-1]:.2f}", refresh=False)
    for _ in range(timed := min(steps, TIMED_STEPS)):  # without the monitor
        train_both()

    rows = [f"{f'Over {timed} more steps':<22}{'loss':>7}{'step':>10}{'iteration':>12}"]
    for name, training in ("nearone.AdamW", ours), ("torch.optim.AdamW", theirs):
        step, iteration = (
            median(t[-timed:]) * 1e3 for t in (training.step_times, training.iteration_times)
        )
        rows.append(
            f"{name:<22}{fmean(training.losses[-timed:]):7.3f}{step:7.2f} ms{iteration:9.2f} ms"
        )
    return "\n".join(rows)


def train_quadratic(path: Path, theorem: str, lr: float, steps: int) -> None:
    model = NoisyQuadratic()
    optimizer = nearone.Adam(model.parameters(), lr=lr, **nearone.theorem_settings(theorem))
    with nearone.Monitor(optimizer, path, level="full", model=model) as monitor:
        for noise in torch.randn(steps, BATCH_SIZE, len(model.weights)):
            optimizer.zero_grad()
            loss = model(noise)
            loss.backward()
            optimizer.step()
            monitor.log(loss=loss)
