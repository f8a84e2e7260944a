"""A faster drop-in Adam for PyTorch that stays right with hyperparameters close to one."""

from nearone import theory
from nearone.monitor.bounds import Bound
from nearone.monitor.monitor import Monitor
from nearone.optim.adam import Adam, AdamW
from nearone.optim.classic import SGD, Adagrad, RMSprop
from nearone.optim.relatives import AdaBelief, AdaFom, GenericAdam, Padam, Yogi
from nearone.record import RecordError, Run, load_run
from nearone.theorems import theorem_settings
from nearone.tuning.batch_size import critical_batch_size
from nearone.tuning.noise import gradient_noise
from nearone.tuning.rate import advise
from nearone.workloads import Workload

__all__ = [
    "SGD",
    "AdaBelief",
    "AdaFom",
    "Adagrad",
    "Adam",
    "AdamW",
    "Bound",
    "GenericAdam",
    "Monitor",
    "Padam",
    "RMSprop",
    "RecordError",
    "Run",
    "Workload",
    "Yogi",
    "advise",
    "critical_batch_size",
    "gradient_noise",
    "load_run",
    "theorem_settings",
    "theory",
]
