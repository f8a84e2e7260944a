"""A faster drop-in Adam for PyTorch that stays right with hyperparameters close to one."""

from nearone.optim.adam import Adam, AdamW
from nearone.theorems import theorem_settings

__all__ = ["Adam", "AdamW", "theorem_settings"]
