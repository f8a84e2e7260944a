"""From a run's record to what is wrong with it, and what to do next (docs/diagnosis.md)."""

from nearone.diagnosis.results import Action, Diagnosis, Figure, Finding
from nearone.diagnosis.verdict import diagnose

__all__ = ["Action", "Diagnosis", "Figure", "Finding", "diagnose"]
