"""A study in words and numbers. The terminal and the page show the same ones."""

import math
from collections import Counter
from collections.abc import Iterator

from nearone.report.page import Note
from nearone.report.text import counted, number
from nearone.study import Study
from nearone.study.claims import MEASURES, Change, Support
from nearone.study.intervals import Comparison, Interval
from nearone.study.optimizers import BASELINE
from nearone.study.theorems import Curve

_NEAR_STATIONARY = 0.1  # the largest ‖∇f‖ at θ* without a warning, as a share of the initial one
_CLAIMS = {
    "β1 near 1": "a long memory for the momentum helps",
    "β2 near 1": "a long memory for the gradients' size helps",
    "A small rate": "a smaller learning rate helps",
    "A large batch": "more samples in a batch help",
    "Diminishing rates": "a rate that falls as 1/√step helps",
    "Condition (1.9)": "it helps if Adam's second moment never falls, as with monotone=True",
}
_OUTCOMES = {
    "supported": "lower",
    "contradicted": "higher",
    "mixed": "lower or higher, by how the rate is tuned,",
    "unclear": "not clearly changed",
}


def estimate(interval: Interval | None) -> str:
    if interval is None:
        return "-"
    if math.isinf(interval.value):
        return "diverged"
    return f"{number(interval.value)} {_range(interval)}"


def _range(interval: Interval) -> str:
    return f"({number(interval.low)} to {number(interval.high)})"


def size(comparison: Comparison | None) -> str:
    """The ratio or the difference, without its interval."""
    if comparison is None:
        return "-"
    if comparison.change is None:
        return "diverged"
    return f"{'×' if comparison.is_ratio else 'Δ '}{number(comparison.change.value)}"


def effect(comparison: Comparison | None) -> str:
    """The verdict, and the ratio or difference behind it."""
    if comparison is None:
        return "-"
    if comparison.change is None:
        before, after = comparison.diverged
        return f"{comparison.verdict}: diverged runs {before} → {after}"
    return f"{comparison.verdict} {size(comparison)} {_range(comparison.change)}"


def bound_verdict(curve: Curve) -> str:
    if curve.verdict == "holds" and curve.looseness:
        return f"holds, {number(curve.looseness)}× the measure"
    return curve.verdict


def describe(study: Study) -> str:
    design = study.design
    return (
        f"{design.steps:,} steps at batch size {design.batch_size:,}, with 95% intervals over "
        f"{design.seeds:,} seeds. Its {study.runs:,} runs took {study.seconds:,.0f} s of process "
        "time, cached ones included."
    )


def claims(study: Study) -> dict[str, list[Change]]:
    """Each claim with its tests."""
    names = dict.fromkeys(change.claim for change in study.changes)
    return {name: [change for change in study.changes if change.claim == name] for name in names}


def claim_verdict(tests: list[Change]) -> Support:
    """By the training loss, since a measure can fall while the loss grows."""
    found = {test.on_loss for test in tests} - {"unclear"}
    return "mixed" if len(found) > 1 else found.pop() if found else "unclear"


def headline(study: Study) -> str:
    verdicts = list(map(claim_verdict, claims(study).values()))
    return f"The loss supports {verdicts.count('supported')} of the paper's {len(verdicts)} claims"


def notes(study: Study) -> list[Note]:
    """Each claim's verdict, and then what a reader needs to know beside them."""
    parts = claim_notes, _of_measures, _of_theorems, _of_optimizers, _of_method
    return [note for part in parts for note in part(study)]


def claim_notes(study: Study) -> Iterator[Note]:
    for claim, tests in claims(study).items():
        found = Counter(test.on_loss for test in tests)
        outcomes = " and ".join(f"{_OUTCOMES[name]} in {n}" for name, n in found.most_common())
        tried = counted(len(tests), "test")
        text = f"The claim is that {_CLAIMS[claim]}. Of {tried}, the loss was {outcomes}."
        yield Note(text, title=f"{claim}: {claim_verdict(tests)}")


def _of_measures(study: Study) -> Iterator[Note]:
    changes = study.changes
    if names := [c.name for c in changes if any(c.effects[m].after.high < 0 for m in MEASURES)]:
        yield Note(
            "A measure is negative, which the paper counts as small but which does not show "
            f"closeness to θ*, after: {'; '.join(names)}."
        )


def _of_theorems(study: Study) -> Iterator[Note]:
    checks = study.theorems
    if names := [c.name for c in checks if c.constants and c.constants.v_min == 0]:
        yield Note(
            f"The bound is infinite for {_theorems(names)}: v* = 0, because some weight has a "
            "gradient of exactly zero at the start of a run, as behind an inactive ReLU."
        )
    if names := [c.name for c in checks if not c.curves]:
        yield Note(f"A run diverged under {_theorems(names)}, even at the best rate.", True)
    verdicts = {c.name: {curve.verdict for curve in c.curves.values()} for c in checks}
    if names := [name for name, found in verdicts.items() if "violated" in found]:
        yield Note(
            f"The measure exceeds the plug-in value of {_theorems(names)}. That need not refute "
            "the paper, whose constants must also cover runs that were not seen.",
            True,
        )
    curves = [curve for check in checks for curve in check.curves.values()]
    if finite := [curve for curve in curves if curve.verdict != "infinite"]:
        sharper = sum(curve.bounds[-1].total < curve.cauchy_schwarz for curve in finite)
        yield Note(
            f"At the last step, {sharper} of {counted(len(finite), 'finite bound')} "
            f"{'lies' if sharper == 1 else 'lie'} below what Cauchy-Schwarz gives from the same "
            "plug-in constants."
        )


def _theorems(names: list[str]) -> str:
    return f"Theorem{'s' if len(names) > 1 else ''} {', '.join(names)}"


def _of_optimizers(study: Study) -> Iterator[Note]:
    verdicts = [m.training.verdict for m in study.optimizers if m.name != BASELINE]
    yield Note(
        f"Against tuned linear decay, the training loss is lower for {verdicts.count('better')} of "
        f"{len(verdicts)} methods, higher for {verdicts.count('worse')} and unclear for "
        f"{verdicts.count('unclear')}."
    )


def _of_method(study: Study) -> Iterator[Note]:
    names = [change.name for change in study.changes if change.rate_at_edge]
    names += [method.name for method in study.optimizers if method.tuned.at_edge]
    if names:
        yield Note(
            "The best rate is at the edge of those tried, so a better one may exist, for: "
            f"{'; '.join(names)}.",
            True,
        )
    reference = study.reference
    yield Note(
        f"The measures are taken against one θ*, where the training loss is "
        f"{number(reference.loss)} and ‖∇f‖ is {number(reference.gradient_norm)}. At the start "
        f"they are {number(reference.start_loss)} and {number(reference.start_gradient_norm)}."
    )
    if reference.gradient_norm > _NEAR_STATIONARY * reference.start_gradient_norm:
        yield Note(
            "θ* is far from a stationary point, so the measures say little about convergence. The "
            "losses do not depend on it. More --steps or a larger --batch-size may settle it.",
            True,
        )
    if study.design.samples < study.dataset_size:
        yield Note(
            f"∇f and the training loss cover a fixed {study.design.samples:,} of "
            f"{study.dataset_size:,} samples. The intervals leave out the error of that subset; "
            "--samples raises it."
        )
