"""What a diagnosis consists of."""

import textwrap
from dataclasses import dataclass, field
from importlib import import_module
from typing import Literal

Verdict = Literal["healthy", "warning", "broken"]
Kind = Literal[
    "non-finite",
    "diverged",
    "spike",
    "not learning",
    "rate too high",
    "rate too low",
    "overfitting",
    "dead layer",
    "runaway layer",
    "often clipped",
    "no steps",
]


@dataclass(frozen=True)
class Figure:
    """A number behind a diagnosis: `exact` if read from the record, and otherwise an estimate."""

    name: str
    value: float
    exact: bool

    def __str__(self) -> str:
        value = f"{self.value:,}" if isinstance(self.value, int) else f"{self.value:.3g}"
        return f"{self.name}: {value} ({'exact' if self.exact else 'estimate'})"


@dataclass(frozen=True)
class Action:
    """A next step, for a program to follow.

    Attributes:
        text: the same, as one sentence.
        factor: what to multiply the rate by, for the whole schedule.
        decay_steps: the length of a linear decay to zero.
        step: the last step worth keeping. 0 means to start again, and None to go on from here.
        tensors: the only ones to which it applies, if any are named.
    """

    kind: Literal["keep going", "decay", "raise rate", "lower rate", "go back", "check"]
    text: str
    factor: float | None = None
    decay_steps: int | None = None
    step: int | None = None
    tensors: tuple[str, ...] = ()


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong.

    Attributes:
        step: where it began (for overfitting, the best step), or None if it has no one step.
        tensors: those that the record points to, if any.
        severity: the verdict that it would give alone.
        remedy: what it alone calls for, or None if the run can go on as it is.
    """

    kind: Kind
    step: int | None
    tensors: tuple[str, ...]
    text: str
    severity: Literal["warning", "broken"] = "warning"
    figures: tuple[Figure, ...] = field(default=(), repr=False)
    remedy: Action | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Diagnosis:
    """How a run is going, from `diagnose`.

    Attributes:
        next_step: one sentence, which `action` has as fields.
        findings: worst first. A healthy run has none.
        figures: of the whole run. Each finding has its own too.
        unchecked: a sentence for each check that this record does not allow.
    """

    verdict: Verdict
    next_step: str
    findings: tuple[Finding, ...]
    action: Action = field(repr=False)
    figures: tuple[Figure, ...] = field(default=(), repr=False)
    unchecked: tuple[str, ...] = field(default=(), repr=False)

    @property
    def headline(self) -> str:
        """The verdict and the worst finding, such as "Broken: diverged at step 2"."""
        if not self.findings:
            return "Healthy: nothing wrong was found"
        worst = self.findings[0]
        at = "after" if worst.kind == "overfitting" else "at"
        where = "" if worst.step is None else f" {at} step {worst.step:,}"
        return f"{self.verdict.capitalize()}: {worst.kind}{where}"

    def __str__(self) -> str:
        paragraphs = [
            [f"{self.headline}.", f"Next: {self.next_step}"],
            [f"- {finding.kind.capitalize()}. {finding.text}" for finding in self.findings],
            [*map(str, self.figures)],
            [*self.unchecked],
        ]
        return "\n\n".join(
            "\n".join(textwrap.fill(line, 100, subsequent_indent="  ") for line in lines)
            for lines in paragraphs
            if lines
        )

    def _repr_html_(self) -> str:
        """For notebooks. The report is a layer above this one, so it loads only now."""
        return str(import_module("nearone.report.run").notebook_html(self))


def listed(names: tuple[str, ...], most: int = 3) -> str:
    """Tensors' names for a sentence."""
    if len(names) > most:
        return f"{', '.join(names[:most])} and {len(names) - most} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def going_back(step: int) -> str:
    """How a sentence that advises an earlier checkpoint starts."""
    return f"Go back to step {step:,} or earlier" if step else "Start again"
