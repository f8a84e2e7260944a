"""The paper's advice, each piece as a change to Adam at its best constant rate."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from nearone.study.design import LARGE_BATCH_FACTOR
from nearone.study.experiments import Lab
from nearone.study.intervals import Comparison, compare
from nearone.study.procedures import Outcome
from nearone.trials import Trial

Support = Literal["supported", "contradicted", "mixed", "unclear"]

MEASURES = ("momentum", "gradient", "late momentum", "late gradient")
TRAINING_LOSSES = ("training loss", "retuned loss")
LOSSES = (*TRAINING_LOSSES, "validation loss")


@dataclass(frozen=True)
class Change:
    """One test of a claim: `after` follows the paper's advice further than `before`.

    Attributes:
        effects: by the names in MEASURES and LOSSES. "late" is the second half of the run, and
            "retuned" the training loss with each side at its own best rate. A change of the rate
            itself has none, nor has a workload without validation data a validation loss.
        rate_at_edge: a search for either side's own rate ended at the edge of its range.
    """

    claim: str
    name: str
    before: Trial
    after: Trial
    effects: dict[str, Comparison]
    rate_at_edge: bool = False

    @property
    def on_measures(self) -> Support:
        return self._support(MEASURES)

    @property
    def on_loss(self) -> Support:
        """On the training loss alone, as the paper says nothing of held-out data."""
        return self._support(TRAINING_LOSSES)

    def _support(self, names: Iterable[str]) -> Support:
        verdicts = {self.effects[name].verdict for name in names if name in self.effects}
        if "better" in verdicts:
            return "mixed" if "worse" in verdicts else "supported"
        return "contradicted" if "worse" in verdicts else "unclear"


class _PlannedChange(NamedTuple):
    claim: str
    name: str
    before: Trial
    after: Trial
    retune: bool = True


def judge_claims(lab: Lab) -> list[Change]:
    plan = _plan(lab)
    sides = _distinct(trial for change in plan for trial in (change.before, change.after))
    observed = lab.observe(sides, "claims")
    free = _distinct(trial for c in plan if c.retune for trial in (c.before, c.after))
    searches = lab.tune(free, "claims")
    retuned = lab.score([tuned.trial for tuned in searches], "claims, retuned")

    def quantities(trial: Trial, retune: bool) -> dict[str, list[float]]:
        runs = [_quantities(run, trial) for run in observed[sides.index(trial)]]
        found = {name: [run[name] for run in runs] for name in runs[0]}
        if retune:
            found["retuned loss"] = [run.training_loss for run in retuned[free.index(trial)]]
        return found

    changes = []
    for claim, name, before, after, retune in plan:
        old, new = quantities(before, retune), quantities(after, retune)
        effects = {key: compare(old[key], new[key]) for key in MEASURES + LOSSES if key in old}
        at_edge = retune and any(searches[free.index(side)].at_edge for side in (before, after))
        changes.append(Change(claim, name, before, after, effects, at_edge))
    return changes


def _plan(lab: Lab) -> list[_PlannedChange]:
    starts = [lab.design.trial(), lab.design.trial(keywords={"lr_power": 0.5})]
    base, diminishing = (tuned.trial for tuned in lab.tune(starts, "claims"))
    # β2 is low only where β1 is too: β1² > β2 is unstable, and would make any high β2 look good.
    low_beta1, low_betas = replace(base, betas=(0.1, 0.999)), replace(base, betas=(0.1, 0.1))
    factor, size = LARGE_BATCH_FACTOR, base.batch_size
    large = replace(base, batch_size=factor * size)
    short = replace(large, steps=base.steps // factor)
    batches = f"b {size} → {factor * size}"
    monotone = {"monotone": True}
    return [
        _PlannedChange("β1 near 1", "β1 0.1 → 0.9", low_beta1, base),
        _PlannedChange("β1 near 1", "β1 0.9 → 0.99", base, replace(base, betas=(0.99, 0.999))),
        _PlannedChange("β1 near 1", "β1 0.9 → 0.999", base, replace(base, betas=(0.999, 0.999))),
        _PlannedChange("β2 near 1", "β2 0.1 → 0.999, β1 = 0.1", low_betas, low_beta1),
        _PlannedChange("β2 near 1", "β2 0.9 → 0.999", replace(base, betas=(0.9, 0.9)), base),
        _PlannedChange(
            "A small rate", "10α → α", replace(base, lr=10 * base.lr), base, retune=False
        ),
        _PlannedChange(
            "A small rate", "α → α/10", base, replace(base, lr=base.lr / 10), retune=False
        ),
        _PlannedChange("A large batch", f"{batches}, equal steps", base, large),
        _PlannedChange("A large batch", f"{batches}, equal samples", base, short),
        _PlannedChange(
            "Diminishing rates", "α → 1/√k", base, replace(diminishing, lr=1.0), retune=False
        ),
        _PlannedChange("Diminishing rates", "α → tuned c/√k", base, diminishing, retune=False),
        _PlannedChange("Condition (1.9)", "none → (1.9)", base, replace(base, keywords=monotone)),
        _PlannedChange(
            "Condition (1.9)",
            "none → (1.9), β1 = β2 = 0.1",
            low_betas,
            replace(low_betas, keywords=monotone),
        ),
    ]


def _distinct(trials: Iterable[Trial]) -> list[Trial]:
    return list(dict.fromkeys(trials))


def _quantities(run: Outcome, trial: Trial) -> dict[str, float]:
    last = trial.steps - 1
    found = {"training loss": run.training_loss}
    if run.validation_loss is not None:
        found["validation loss"] = run.validation_loss
    for measure in "momentum", "gradient":
        found[measure] = run.mean(measure, 1, last)
        found[f"late {measure}"] = run.mean(measure, last // 2 + 1, last)
    return found
