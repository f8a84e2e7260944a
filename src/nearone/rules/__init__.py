"""The update rules, each written once for every back end. docs/architecture.md shows how."""

from nearone.rules import xp
from nearone.rules.base import Assumption, Buffer, Counter, Moments, Rule, State, Step, Update

__all__ = ["Assumption", "Buffer", "Counter", "Moments", "Rule", "State", "Step", "Update", "xp"]
