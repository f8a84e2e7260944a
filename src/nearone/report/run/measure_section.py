"""The section on the paper's measures, and the quantities behind them."""

from nearone.monitor.plateau import STANDARD_ERRORS
from nearone.record import Run
from nearone.report.charts import Chart
from nearone.report.page import Section
from nearone.report.run.bounds import MEASURES, full_windows
from nearone.report.run.overlay import Runs, Series, by_window, column, overlay

_BY_STEP = {
    "gradient_measure": (
        "Gradient measure against your reference",
        "How far each gradient points towards the weights that you gave: the paper's (1.6).",
    ),
    "momentum_measure": (
        "Momentum measure against your reference",
        "How far the momentum points towards the weights that you gave: the paper's (1.4).",
    ),
    "step_term": ("Step term", "What the length of each step adds to the measures."),
    "max_gradient_square": (
        "Largest squared gradient entry",
        "Its maximum is the paper's M, with which the bounds grow.",
    ),
    "min_v": (
        "Smallest second moment",
        "Its minimum is the paper's v*. The theorems divide by it, so 0 makes them infinite.",
    ),
}


def measure_section(runs: Runs) -> Section:
    charts: list[Chart] = [
        overlay(
            runs,
            "Measures against each window's start",
            "exact",
            "Below zero, the gradient leads on from where each window of steps began; above zero, "
            f"it leads back there. Any bars are an estimate: ±{STANDARD_ERRORS} standard errors.",
            _from_start,
            scale="linear",
        ),
        overlay(
            runs,
            "Measures of the whole run",
            "exact",
            "How far the steps so far pointed, on average, to where the weights then were: the "
            "paper's (1.7) and (1.5).",
            _whole_run,
        ),
        overlay(
            runs,
            "What the measures are made of",
            "exact",
            "The momentum measure is the distance covered (progress), the cost of finite steps "
            "(step) and the effect of decay and changing rates (drift). The gradient measure adds "
            "the momentum's delay (lag).",
            _split,
        ),
    ]
    for name, (title, caption) in _BY_STEP.items():
        charts.append(overlay(runs, title, "exact", caption, column(name), noisy=True))
    return Section(
        "Measures",
        "Iiduka's paper on Adam asks how strongly each step's gradient g pulls the weights θₖ "
        "towards some reference weights θ. That is the gradient measure, g·(θₖ − θ); the momentum "
        "measure has Adam's average m in place of g. They describe the path taken, and a small "
        "value does not show that the loss is near a minimum.",
        charts,
    )


def _from_start(run: Run) -> Series:
    _, errors = by_window(run.windows, "standard_error")
    return {
        "gradient": (*by_window(run.windows, "gradient_measure"), STANDARD_ERRORS * errors),
        "momentum": by_window(run.windows, "momentum_measure"),
    }


def _whole_run(run: Run) -> Series:
    return {name: by_window(full_windows(run), "run", f"{name}_measure") for name in MEASURES}


def _split(run: Run) -> Series:
    terms = "progress", "drift", "step", "lag"
    return {term: by_window(full_windows(run), "run", "split", term) for term in terms}
