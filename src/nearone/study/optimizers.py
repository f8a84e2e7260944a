"""The optimizers of the paper's Table 1 and its theorems, tuned alike, against linear decay."""

from dataclasses import dataclass
from typing import Any

from nearone.study.experiments import Lab
from nearone.study.intervals import Comparison, compare
from nearone.study.theorems import theorem_trial
from nearone.study.tuning import Tuned
from nearone.theorems import THEOREMS

BASELINE = "Adam, linear decay"

_ROOT_DECAY = {"lr_power": 0.5}
# Each under the table's law for its rate, and with its own default betas and eps. The table's
# last two rows, adaptive methods under (1.9), are run as the schedules of Theorems 3.3 and 3.5.
_TABLE_1: dict[str, dict[str, Any]] = {
    "SGD": {"optimizer": "SGD"},
    "Adam": {},
    "Yogi": {"optimizer": "Yogi"},
    "Generic Adam, 1/√k": {"optimizer": "GenericAdam"},
    "AdaFom, 1/√k": {"optimizer": "AdaFom", "keywords": _ROOT_DECAY},
    "AMSGrad": {"keywords": {"amsgrad": True, "bias_correction": "none"}},
    "AdaBelief, 1/√k": {"optimizer": "AdaBelief", "keywords": _ROOT_DECAY},
    "Padam": {"optimizer": "Padam"},
}


@dataclass(frozen=True)
class RankedOptimizer:
    """A method at its best rate. Each comparison is from the baseline to this method."""

    name: str
    tuned: Tuned
    training: Comparison
    validation: Comparison | None


def rank_optimizers(lab: Lab) -> list[RankedOptimizer]:
    """From the lowest mean training loss to the highest, the baseline among them."""
    trials = {name: lab.design.trial(**changes) for name, changes in _TABLE_1.items()}
    trials |= {f"Theorem {name}": theorem_trial(lab.design, name) for name in THEOREMS}
    tuned = [lab.baseline, *lab.tune(list(trials.values()), "optimizers")]
    runs = lab.score([method.trial for method in tuned], "optimizers")
    training = [[run.training_loss for run in seeds] for seeds in runs]
    validation = [[v for run in seeds if (v := run.validation_loss) is not None] for seeds in runs]
    ranked = [
        RankedOptimizer(
            name,
            tuned[index],
            compare(training[0], training[index]),
            compare(validation[0], validation[index]) if validation[0] else None,
        )
        for index, name in enumerate([BASELINE, *trials])
    ]
    return sorted(ranked, key=lambda method: method.training.after.value)
