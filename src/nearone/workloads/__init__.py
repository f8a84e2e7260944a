"""What to train: `Workload`, and the built-in ones by name."""

from nearone.workloads.loading import BUILT_IN, load_workload
from nearone.workloads.workload import Workload

__all__ = ["BUILT_IN", "Workload", "load_workload"]
