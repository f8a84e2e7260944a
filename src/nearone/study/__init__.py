"""The paper's claims, theorems and optimizers, put to the test on a workload (docs/study.md)."""

from nearone.study.claims import judge_claims
from nearone.study.design import Design
from nearone.study.experiments import Lab
from nearone.study.optimizers import rank_optimizers
from nearone.study.run import Study, run_study
from nearone.study.theorems import check_theorems

__all__ = [
    "Design",
    "Lab",
    "Study",
    "check_theorems",
    "judge_claims",
    "rank_optimizers",
    "run_study",
]
