"""`run_study`: all three parts of a study, and what they found."""

from dataclasses import dataclass

from nearone.study.claims import Change, judge_claims
from nearone.study.design import Design
from nearone.study.experiments import Lab
from nearone.study.optimizers import RankedOptimizer, rank_optimizers
from nearone.study.procedures import Reference
from nearone.study.theorems import TheoremCheck, check_theorems
from nearone.trials import Runner, searching
from nearone.workloads import Workload
from nearone.workloads.workload import check_workload


@dataclass(frozen=True)
class Study:
    """The results, as plain data.

    Attributes:
        workload: its name.
        dataset_size: the samples in its training set.
        runs: how many it rests on, cached ones included.
        seconds: their process time.
    """

    workload: str
    dataset_size: int
    design: Design
    reference: Reference
    changes: list[Change]
    theorems: list[TheoremCheck]
    optimizers: list[RankedOptimizer]
    runs: int
    seconds: float


def run_study(
    workload: Workload, design: Design | None = None, runner: Runner | None = None
) -> Study:
    """Test the paper on `workload`. A runner with a cache lets an interrupted study resume."""
    check_workload(workload)
    with searching(runner) as runner:
        lab = Lab(workload, design or Design(), runner)
        return Study(
            workload.name,
            len(workload.dataset),
            lab.design,
            lab.reference,
            judge_claims(lab),
            check_theorems(lab),
            rank_optimizers(lab),
            lab.runs,
            lab.seconds,
        )
