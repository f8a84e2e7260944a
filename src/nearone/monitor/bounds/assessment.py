"""Each bound beside the quantity that it bounds, for one run and one reference."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from nearone import theory
from nearone.monitor.bounds.conditions import THEOREM_SCOPES, Conditions
from nearone.monitor.bounds.running_sums import Evaluation, RunningSums
from nearone.theorems import THEOREMS
from nearone.theory import Measure, Terms

MEASURES: tuple[Measure, ...] = ("momentum", "gradient")
_ON_THIS_RUN = "A bound on this run, with its realised constants"


@dataclass(frozen=True)
class Bound:
    """An upper bound on one of a run's mean measures."""

    name: str
    measure: Measure
    value: float | None
    """None where the bound's conditions fail. It is infinite where a constant makes it so."""
    measured: float
    """The exact mean that it bounds, over `steps`."""
    status: str
    terms: Mapping[str, float] = field(default_factory=dict)
    steps: tuple[int, int] = (0, 0)
    """The first and the last step, counted from 1 as in the record."""


@dataclass
class Assessment:
    sums: RunningSums
    conditions: Conditions
    step_mean: theory.StepMean | None
    at: Evaluation
    steps_before: int
    """The steps of the run that came before those of `sums`."""

    def constants(self) -> dict[str, float]:
        sums, at = self.sums, self.at
        v_min = 0.0 if sums.v_min == math.inf else sums.v_min
        return {
            "D": at.distance,
            "D_tilde": at.coordinate_square,
            "B": sums.B,
            "M": sums.M,
            "v_min": v_min,
            "d": at.dimension,
        }

    def split(self) -> dict[str, float]:
        (momentum, gradient), step = self.at.measures, self.sums.step_term
        progress = self.at.progress
        totals = {"progress": progress, "drift": momentum - progress - step, "step": step}
        totals["lag"] = gradient - momentum
        return {name: total / self.sums.steps for name, total in totals.items()}

    def summary(self) -> dict[str, Any]:
        """What the record gets at a window's end."""
        steps = self.sums.steps
        return {
            "steps": steps,
            **{f"{name}_measure": getattr(self.at.measures, name) / steps for name in MEASURES},
            "split": self.split(),
            "constants": self.constants(),
            "bounds": [asdict(bound) | {"steps": list(bound.steps)} for bound in self.bounds()],
        }

    def bounds(self) -> Iterator[Bound]:
        for measure in MEASURES:
            for name in THEOREMS:
                terms = partial(self._theorem, name)
                yield self._bound(
                    f"theorem {name}", measure, terms, ("rule", name, *THEOREM_SCOPES)
                )
            lean_scopes = ("beta1", "average") if measure == "gradient" else ()
            yield self._bound(
                "general", measure, self._general, ("rule", "path", "rounding", "beta1")
            )
            yield self._bound(
                "lean", measure, self._lean, ("rule", "path", "rounding", *lean_scopes)
            )
            yield self._bound("sharp", measure, self._sharp, ("rule", "path"))
            yield self._bound("cauchy-schwarz", measure, self._cauchy_schwarz, ())

    def _bound(
        self,
        name: str,
        measure: Measure,
        terms_of: Callable[[Measure], Terms],
        scopes: tuple[str, ...],
    ) -> Bound:
        last, total = self.sums.steps, getattr(self.at.measures, measure)
        reason, skipped = self.conditions.reason(*scopes), 0
        if not math.isfinite(total + self.sums.B + self.at.distance + self.at.slack):
            reason = "the run or the reference has values that are not finite."
        if reason is None and name.startswith("theorem"):
            if last > self.conditions.head_steps:
                skipped, total = self.conditions.head_steps, total - getattr(self.at.head, measure)
            else:
                reason = f"it starts at step {self.conditions.head_steps + 1}."
        measured, steps = (
            total / (last - skipped),
            (self.steps_before + skipped + 1, self.steps_before + last),
        )
        if reason is None:
            try:
                terms = terms_of(measure)
            except ValueError as error:
                reason = str(error)
            else:
                # Its terms add up to the same, but for rounding that could put it under.
                value = measured + self.at.slack / last if name == "sharp" else terms.total
                zero_v = value == math.inf and self.sums.v_min == 0
                status = _ON_THIS_RUN + ("; infinite, because v* is 0." if zero_v else ".")
                return Bound(name, measure, value, measured, status, dict(terms), steps)
        return Bound(name, measure, None, measured, f"No value: {reason}", steps=steps)

    def _realised(self) -> theory.Constants:
        return theory.Constants(G=self.sums.B, **self.constants())  # type: ignore[arg-type]

    def _theorem(self, name: str, measure: Measure) -> Terms:
        if self.step_mean and self.step_mean.name == name:
            return self.step_mean.terms(self._realised(), measure)
        settings = self.conditions.theory_settings()
        return theory.theorem(name, self._realised(), settings, self.sums.steps - 1, measure)

    def _general(self, measure: Measure) -> Terms:
        forms = [theory.general(self._realised(), self.sums.moving, measure)]
        with suppress(ValueError):  # w fell
            forms.append(theory.general(self._realised(), self.sums.moving, measure, monotone=True))
        return self._over_all_steps(min(forms, key=lambda terms: terms.total))

    def _lean(self, measure: Measure) -> Terms:
        norm = self.at.reference_norm
        terms = theory.lean(self._realised(), self.sums.moving, measure, reference_norm=norm)
        return self._over_all_steps(terms)

    def _over_all_steps(self, terms: Terms) -> Terms:
        """The derivations need α > 0. A step without it is bounded by Cauchy-Schwarz."""
        sums = self.sums
        shares = {name: term * sums.moving.steps / sums.steps for name, term in terms.items()}
        if sums.idle_steps:
            shares["idle"] = self.at.distance * sums.B * sums.idle_steps / sums.steps
        return Terms(shares)

    def _sharp(self, measure: Measure) -> Terms:
        split = self.split()
        distance = split["progress"] + split["drift"] + self.at.slack / self.sums.steps
        lag = {"lag": split["lag"]} if measure == "gradient" else {}
        return Terms({"distance": distance, "step": split["step"], **lag})

    def _cauchy_schwarz(self, measure: Measure) -> Terms:
        return theory.cauchy_schwarz(self._realised(), measure)
