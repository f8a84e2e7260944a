"""A faster drop-in Adam for PyTorch that stays right with hyperparameters close to one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nearone import theory
from nearone.diagnosis import Diagnosis, Finding, diagnose
from nearone.record import RecordError, Run, load_run
from nearone.theorems import theorem_settings

if TYPE_CHECKING:
    from nearone.monitor.bounds.assessment import Bound as Bound
    from nearone.monitor.monitor import Monitor as Monitor
    from nearone.optim.adam import Adam as Adam
    from nearone.optim.adam import AdamW as AdamW
    from nearone.optim.adam_variants import Adamax as Adamax
    from nearone.optim.adam_variants import NAdam as NAdam
    from nearone.optim.adam_variants import RAdam as RAdam
    from nearone.optim.classic import SGD as SGD
    from nearone.optim.classic import Adagrad as Adagrad
    from nearone.optim.classic import RMSprop as RMSprop
    from nearone.optim.muon import Muon as Muon
    from nearone.optim.relatives import AdaBelief as AdaBelief
    from nearone.optim.relatives import AdaFom as AdaFom
    from nearone.optim.relatives import GenericAdam as GenericAdam
    from nearone.optim.relatives import Padam as Padam
    from nearone.optim.relatives import Yogi as Yogi
    from nearone.optim.schedule_free import ScheduleFreeAdamW as ScheduleFreeAdamW
    from nearone.tuning.batch_size.critical import critical_batch_size as critical_batch_size
    from nearone.tuning.noise import gradient_noise as gradient_noise
    from nearone.tuning.rate import advise as advise
    from nearone.workloads import Workload as Workload

# These need torch, whose import takes seconds. Reading a record or evaluating a bound does not.
_HOMES = {
    **dict.fromkeys(["Adam", "AdamW"], "optim.adam"),
    **dict.fromkeys(["Adamax", "NAdam", "RAdam"], "optim.adam_variants"),
    **dict.fromkeys(["SGD", "Adagrad", "RMSprop"], "optim.classic"),
    **dict.fromkeys(["AdaBelief", "AdaFom", "GenericAdam", "Padam", "Yogi"], "optim.relatives"),
    "ScheduleFreeAdamW": "optim.schedule_free",
    "Bound": "monitor.bounds.assessment",
    "Monitor": "monitor.monitor",
    "Muon": "optim.muon",
    "Workload": "workloads",
    "advise": "tuning.rate",
    "critical_batch_size": "tuning.batch_size.critical",
    "gradient_noise": "tuning.noise",
}
_PACKAGES = ("integrations", "report", "study", "trials", "workloads")
__all__ = ["RecordError", "Run", "load_run", "theorem_settings", "theory"]
__all__ += ["Diagnosis", "Finding", "diagnose"]
__all__.extend(_HOMES)


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # so that a misspelt name stays an error for a type checker

    def __getattr__(name: str) -> Any:
        if name in _PACKAGES:
            return import_module(f"nearone.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module 'nearone' has no attribute {name!r}")
        found = globals()[name] = getattr(import_module(f"nearone.{_HOMES[name]}"), name)
        return found
