"""What the page shows of a study, section by section."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nearone.report.charts import Chart, colour
from nearone.report.line_chart import Line, LineChart
from nearone.report.page import Section, Table
from nearone.report.study.charts import IntervalChart
from nearone.report.study.text import bound_verdict, effect, estimate, size
from nearone.report.text import number
from nearone.study import Study
from nearone.study.claims import LOSSES, MEASURES, TRAINING_LOSSES
from nearone.study.intervals import Comparison, Interval
from nearone.study.optimizers import BASELINE
from nearone.study.theorems import TheoremCheck
from nearone.study.tuning import RATES_TRIED

_CONSTANTS = {"D": "D", "D_tilde": "D̃", "G": "G", "B": "B", "M": "M", "v_min": "v*"}
_CONSTANTS |= {"variance": "σ²", "d": "d"}


def study_sections(study: Study) -> list[Section]:
    """The first table of each holds its verdicts."""
    return [build(study) for build in (_claims, _theorems, _rates, _optimizers)]


def _effect_charts(
    title: str, effects: Mapping[str, Mapping[str, Comparison]], names: Sequence[str], sides: str
) -> Iterator[Chart]:
    """`effects` is by row, then by quantity. Ratios and differences cannot share an axis."""
    for is_ratio in True, False:
        series = {
            name: {
                row: found.change
                for row, comparisons in effects.items()
                if (found := comparisons.get(name)) and found.change and found.is_ratio == is_ratio
            }
            for name in names
        }
        yield IntervalChart(
            title if is_ratio else f"{title}, where a value is not positive",
            "estimate",
            "Left of the line is better. The table has every comparison, diverged runs included.",
            series,
            list(effects),
            sides.format("÷" if is_ratio else "−"),
            is_log=is_ratio,
            neutral=float(is_ratio),
        )


def _claims(study: Study) -> Section:
    changes = study.changes
    effects = {change.name: change.effects for change in changes}
    charts = [
        *_effect_charts("Effect on the measures", effects, MEASURES, "after {} before"),
        *_effect_charts("Effect on the loss", effects, LOSSES, "after {} before"),
    ]

    def details(title: str, names: Sequence[str]) -> Table:
        names = [name for name in names if any(name in found for found in effects.values())]
        rows = [[row, *(effect(effects[row].get(name)) for name in names)] for row in effects]
        return Table(title, "estimate", ["change", *names], rows)

    verdicts = [
        [c.claim, c.name, c.on_measures, c.on_loss, *map(size, map(c.effects.get, TRAINING_LOSSES))]
        for c in changes
    ]
    values = [
        [change.name, name, estimate(found.before), estimate(found.after)]
        for change in changes
        for name, found in change.effects.items()
    ]
    return Section(
        "Claims",
        "Each row takes one piece of the paper's advice, starting from Adam at its best constant "
        f"rate, α = {number(changes[0].after.lr)}. The measures are the means of m·(θ − θ*) and "
        "∇f·(θ − θ*), over the run or its second half (late). The retuned loss gives each side "
        "its own best rate. A claim is supported if some interval shows a gain and none a loss, "
        "contradicted in the opposite case, and mixed if both occur. The validation loss has no "
        "vote, as the paper is about the training loss. (1.9) is the paper's condition that Adam's "
        "second moment never falls, which monotone=True enforces.",
        [*charts[::2], *charts[1::2]],  # the ratios first
        [
            Table(
                "Verdicts on the claims",
                "estimate",
                ["claim", "change", "on the measures", "on the loss", "loss", "retuned"],
                verdicts,
            ),
            details("Effects on the measures", MEASURES),
            details("Effects on the loss", LOSSES),
            Table("Means", "estimate", ["change", "quantity", "before", "after"], values, True),
        ],
    )


def _theorem_chart(check: TheoremCheck) -> Chart:
    lines = []
    for index, (measure, curve) in enumerate(check.curves.items()):
        steps, shade = np.array(curve.steps), colour(index)
        means = np.array([mean.value for mean in curve.means])
        errors = np.array([mean.high for mean in curve.means]) - means
        bounds = np.array([bound.total for bound in curve.bounds])
        plain = np.full(len(steps), curve.cauchy_schwarz, float)
        for values in means, bounds, plain:
            values[values <= 0] = np.nan
        lines += [
            Line(f"{measure} measure", steps, means, shade, errors=errors),
            Line(f"{measure}: theorem", steps, bounds, shade, "dash"),
            Line(f"{measure}: Cauchy-Schwarz", steps, plain, shade, "dot"),
        ]
    infinite = check.constants and check.constants.v_min == 0
    caption = "v* = 0 makes the theorem infinite. " if infinite else ""
    caption += "Means up to step K, where positive. Bounds are at plug-in constants."
    # On two log axes, K^-p is a straight line.
    x_axis = {"title": {"text": "K", "standoff": 6}, "type": "log", "dtick": 1}
    title = f"Theorem {check.name}"
    return LineChart(title, "estimate", caption, lines, scale="log", height=340, x_axis=x_axis)


def _theorems(study: Study) -> Section:
    checks = study.theorems
    verdicts = [
        [check.name, *(list(map(bound_verdict, check.curves.values())) or ["diverged"] * 2)]
        for check in checks
    ]
    values = [
        [
            check.name,
            measure,
            estimate(curve.means[-1]),
            number(curve.bounds[-1].total),
            curve.bounds[-1].dominant,
            number(curve.cauchy_schwarz),
        ]
        for check in checks
        for measure, curve in check.curves.items()
    ]
    constants = [
        [check.name, number(check.trial.lr)]
        + [number(getattr(check.constants, name)) for name in _CONSTANTS]
        for check in checks
        if check.constants
    ]
    return Section(
        "Theorems",
        "Each theorem's schedule runs at its best rate, with ε = 0 and independent batches. A "
        "theorem bounds an expectation only if its constants cover every possible run. These are "
        "plug-in constants, the extremes of the runs seen, so each value only estimates a bound. "
        "Theorems 3.1 and 3.2 bound single steps, and are averaged here like the measures.",
        [_theorem_chart(check) for check in checks],
        [
            Table(
                "Theorems at plug-in constants",
                "estimate",
                ["theorem", "momentum measure", "gradient measure"],
                verdicts,
            ),
            Table(
                "At the last step",
                "estimate",
                ["theorem", "measure", "mean", "theorem's value", "largest term", "Cauchy-Schwarz"],
                values,
            ),
            Table(
                "Plug-in constants",
                "estimate",
                ["theorem", "α", *_CONSTANTS.values()],
                constants,
                folded=True,
            ),
        ],
    )


def _rates(study: Study) -> Section:
    series: dict[str, dict[str, Interval]] = {"momentum": {}, "gradient": {}, "Table 2": {}}
    for check in study.theorems:
        for measure, curve in check.curves.items():
            if curve.exponent:
                series[measure][f"Theorem {check.name}"] = curve.exponent
        if stated := check.table_exponent:
            series["Table 2"][f"Theorem {check.name}"] = Interval(stated, stated, stated)
    names = [f"Theorem {check.name}" for check in study.theorems]
    rows = [
        [
            check.name,
            number(check.table_exponent),
            estimate(series["momentum"].get(name)),
            check.pace or "-",
            estimate(series["gradient"].get(name)),
        ]
        for name, check in zip(names, study.theorems, strict=True)
    ]
    header = ["theorem", "Table 2", "momentum measure", "pace", "gradient measure"]
    caption = "There is no fit where a run's mean is not positive."
    return Section(
        "Rates",
        "The p of K^-p, fitted to each run's mean measure over the last nine tenths of its steps. "
        "Table 2 gives an upper bound on the momentum measure, above a floor, so neither a faster "
        "nor a slower fit refutes it. A p near 1 says that the early steps make up the mean.",
        [IntervalChart("Fitted exponents", "estimate", caption, series, names, "p")],
        [Table("Fitted exponents p of K^-p", "estimate", header, rows)],
    )


def _optimizers(study: Study) -> Section:
    ranked = study.optimizers
    effects = {
        method.name: {"training loss": method.training}
        | ({"validation loss": method.validation} if method.validation else {})
        for method in ranked
        if method.name != BASELINE
    }
    names = "training loss", "validation loss"
    ranking = [
        [
            m.name,
            number(m.tuned.trial.lr),
            number(m.training.after.value),
            effect(m.training) if m.name in effects else "baseline",
        ]
        for m in ranked
    ]
    held_out = [
        [
            m.name,
            estimate(m.validation.after),
            effect(m.validation) if m.name in effects else "baseline",
        ]
        for m in ranked
        if m.validation
    ]
    tried = [
        [m.name, *(f"{number(lr)}: {number(loss)}" for lr, loss in m.tuned.losses.items())]
        for m in ranked
    ]
    against, columns = "against linear decay", ["method", *["rate: loss"] * RATES_TRIED]
    tables = [
        Table("Optimizers", "estimate", ["method", "rate", names[0], against], ranking),
        Table("On held-out data", "estimate", ["method", names[1], against], held_out),
        Table("Training loss at each rate tried", "estimate", columns, tried, folded=True),
    ]
    return Section(
        "Optimizers",
        "Table 1's methods, each under that table's law for its rate, and the six theorems' "
        f"schedules. Each gets {RATES_TRIED} rates, keeps its default betas, and is judged on "
        "seeds that the search did not see. The baseline is Adam with a linear decay to zero.",
        list(_effect_charts("Loss against the baseline", effects, names, "method {} baseline")),
        tables,
    )
