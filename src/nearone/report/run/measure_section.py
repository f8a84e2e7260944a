"""The section on the paper's measures, by window and over the whole run."""

import numpy as np

from nearone.monitor.plateau import PHASES, STANDARD_ERRORS
from nearone.record import Run
from nearone.report.charts import Chart
from nearone.report.page import Section
from nearone.report.run.bounds import MEASURES, full_windows
from nearone.report.run.overlay import Runs, Series, by_window, column, overlay


def measure_section(runs: Runs) -> Section:
    def phase(run: Run) -> Series:
        windows = [window for window in run.windows if window.get("phase") in PHASES]
        steps = np.array([window["step"] for window in windows])
        return {"": (steps, np.array([PHASES.index(w["phase"]) for w in windows], float))}

    def gain(run: Run) -> Series:
        return {"": by_window(run.windows, "cooldown_gain")}

    def from_start(run: Run) -> Series:
        _, errors = by_window(run.windows, "standard_error")
        return {
            "gradient": (*by_window(run.windows, "gradient_measure"), STANDARD_ERRORS * errors),
            "momentum": by_window(run.windows, "momentum_measure"),
        }

    def whole_run(run: Run) -> Series:
        return {name: by_window(full_windows(run), "run", f"{name}_measure") for name in MEASURES}

    def split(run: Run) -> Series:
        windows = [window for window in full_windows(run) if window["run"].get("split")]
        terms = "progress", "drift", "step", "lag"
        return {term: by_window(windows, "run", "split", term) for term in terms}

    charts: list[Chart] = [
        overlay(
            runs,
            "Plateau test",
            "estimate",
            "Whether each window's gradient measure is clearly below zero, or clearly above.",
            phase,
            levels=PHASES,
            scale="linear",
        ),
        overlay(
            runs,
            "Gain from decaying the rate",
            "estimate",
            "The loss that decaying to zero would take off, at the windows that allow an estimate.",
            gain,
        ),
        overlay(
            runs,
            "Measures against each window's start",
            "exact",
            "Negative in descent, positive when noise holds the run up. Any bars are an estimate: "
            f"±{STANDARD_ERRORS} standard errors.",
            from_start,
            scale="linear",
        ),
        overlay(
            runs,
            "Measures of the whole run",
            "exact",
            "Means over all steps so far, (1.7) and (1.5), against the weights at that step.",
            whole_run,
        ),
        overlay(
            runs,
            "What the measures are made of",
            "exact",
            "Progress, drift and step add up to the momentum measure; with lag, to the gradient's.",
            split,
        ),
    ]
    for measure, equation in zip(MEASURES, ("(1.6)", "(1.4)"), strict=True):
        title = f"{measure.capitalize()} measure against your reference"
        pick = column(f"{measure}_measure")
        charts.append(overlay(runs, title, "exact", f"{equation} at each step.", pick, noisy=True))
    return Section(
        "Measures",
        "The gradient measure is g·(θₖ − θ) and the momentum measure m·(θₖ − θ), for a reference "
        "θ. They describe the path taken. A small value does not show that the loss is near a "
        "minimum.",
        charts,
    )
