"""Which bounds a run's settings and course still allow, and why not the others."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
import torch

from nearone import rules, theory
from nearone.kernels.program import Floats
from nearone.monitor.block import Block
from nearone.optim.entries import Entry
from nearone.optim.groups import GroupTable, Reading
from nearone.schedules import FLOAT32_WHOLE_NUMBERS, Settings
from nearone.theorems import THEOREMS, theorem_settings

Scope = Literal["rule", "path", "rounding", "beta1", "average", "theorems"]
"""What a bound can rest on: a step along m / h, no other movement of the weights, negligible
rounding, one β1 for all weights, an m that averages the run's own gradients, and the theorems'
further conditions."""

THEOREM_SCOPES = get_args(Scope)
_VARIED = "the settings differ between groups, or were changed during the run."
_POWERS = ("lr_power", "beta1_power", "beta2_power")
_SAME_SUM = 1e-4  # one sum of squares, taken by two back ends


@dataclass
class Conditions:
    """Plain data, for checkpoints."""

    broken: dict[str, str] = field(default_factory=dict)
    """For each scope or theorem that fails, the first reason."""
    settings: list[float] = field(default_factory=list)
    """The first group's numbers at the first step."""
    method: str = ""
    keeps_state: bool = False
    counts_steps: bool = False
    is_monotone: bool = False
    spreads: list[float] = field(default_factory=list)
    """Each tensor's squared distance from the anchor after its last step; NaN where unknown."""

    def reason(self, *scopes: str) -> str | None:
        return next((self.broken[scope] for scope in scopes if scope in self.broken), None)

    def fail(self, scope: Scope, reason: str) -> None:
        self.broken.setdefault(scope, reason)

    @property
    def theorems(self) -> list[str]:
        """Those that have not been ruled out."""
        if not self.broken.keys().isdisjoint(THEOREM_SCOPES):
            return []
        return [name for name in THEOREMS if name not in self.broken]

    def see_plan(self, entries: Sequence[Entry], groups: GroupTable) -> None:
        readings = [groups.readings[group] for group in sorted({entry.group for entry in entries})]
        if not readings:
            return
        for method, *_ in readings:
            if reason := method.rule.outside_bounds():
                self.fail("rule", reason)
            if not method.rule.averages_gradients():
                self.fail("average", "m is not a plain average of the gradients.")
        if any(entry.parameter.dtype.to_real().itemsize == 2 for entry in entries):
            self.fail(
                "rounding", "16-bit weights are moved by rounding too, which it does not cover."
            )
        if any(groups.tensors):
            self.fail("theorems", "a setting is a tensor that is not read back.")
        if any(reading.method.state_dtype == torch.bfloat16 for reading in readings):
            self.fail("average", "m is rounded to 16 bits.")
        if not self.method:
            first = readings[0].method
            self.method, self.counts_steps = repr(first), first.stores_step
            self.keeps_state = bool(first.rule.initial_state())
            self.is_monotone = first.rule == rules.Adam("corrected")
            self.settings = groups.table[entries[0].group, :-1].tolist()
            if not any(groups.tensors):
                mismatches = {name: _mismatch(name, readings[0]) for name in THEOREMS}
                self.broken |= {name: reason for name, reason in mismatches.items() if reason}
        if any(repr(reading.method) != self.method for reading in readings):
            self.fail("theorems", _VARIED)

    def see_settings(self, groups: GroupTable, used: list[int]) -> None:
        if (groups.table[used, :-1] != self.settings).any():
            self.fail("theorems", _VARIED)

    def see_steps(self, block: Block) -> None:
        k, stepped_before = block.k, ~np.isnan(self._spreads(block))
        trained = stepped_before | block.active.any(axis=0)
        joined_late = block.steps[0] > 1 and not stepped_before[trained].all()
        if joined_late or not block.active[:, trained].all():
            self.fail("beta1", "some tensors had no gradient at some steps.")
        if (np.fmax.reduce(k.gap1, axis=1) > np.fmin.reduce(k.gap1, axis=1)).any():
            self.fail("beta1", "beta1 differs between tensors.")
        if block.steps[0] == 1 and (k.tick[0, block.active[0]] != 1).any():
            self.fail("average", "the optimizer had taken steps before the monitor began.")
        later = block.active & (block.steps > 1)[:, None]
        out_of_step = k.tick != (block.steps % FLOAT32_WHOLE_NUMBERS)[:, None]
        if self.keeps_state and (later & (out_of_step if self.counts_steps else k.tick == 1)).any():
            self.fail(
                "average", "the optimizer's state is not from the same steps as the monitor's."
            )
        reach = block.w_over_h * block.tensors["max_h"] * block.tensors["spread_before"]
        if self.is_monotone and (block.tensors["slack"] > _SAME_SUM * reach).any():
            self.fail("theorems", "the running maximum was lowered from outside.")
        if (block.tensors["min_h"] < 0).any():
            self.fail("rule", "the momentum is above 1.")
        self._see_spreads(block)

    def _spreads(self, block: Block) -> Floats:
        return np.array(self.spreads or [math.nan] * block.active.shape[1])

    def _see_spreads(self, block: Block) -> None:
        """A step must find each tensor where its last step left it."""
        after = np.vstack([self._spreads(block), block.tensors["spread_after"]])
        rows = np.arange(1, len(after))[:, None] * block.active
        latest = np.vstack([np.zeros_like(rows[0]), np.maximum.accumulate(rows)])
        left = np.take_along_axis(after, latest, axis=0)
        found = block.tensors["spread_before"]
        if (block.active & (abs(found - left[:-1]) > _SAME_SUM * found + 1e-30)).any():
            self.fail("path", "something other than the optimizer moved the weights.")
        self.spreads = left[-1].tolist()

    def anchor_moved(self) -> None:
        self.spreads = [0 * spread for spread in self.spreads]

    def renumber(self, moves: Mapping[int, int], tensor_count: int) -> None:
        moved = {moves[old]: x for old, x in enumerate(self.spreads) if not math.isnan(x)}
        self.spreads = [moved.get(position, math.nan) for position in range(tensor_count)]

    def theory_settings(self) -> theory.Settings:
        numbers = Settings(*self.settings)
        powers = {name: getattr(numbers, name) or None for name in _POWERS}
        return theory.Settings(lr=numbers.lr, beta1=numbers.beta1, beta2=numbers.beta2, **powers)


def _mismatch(name: str, reading: Reading) -> str | None:
    """Why a group's settings are not those of a theorem."""
    method, settings, _ = reading
    rule, schedule, assumed = method.rule, method.schedule, THEOREMS[name]
    if type(rule) is not rules.Adam or schedule.correction != "power":
        return "it covers only Adam, with its usual bias correction."
    if method.decay == "decoupled":
        return "it assumes no decoupled weight decay."
    if settings.eps:
        return f"it assumes eps=0, and eps is {settings.eps:g}."
    powers = {power: value for power in _POWERS if (value := getattr(settings, power))}
    if powers.keys() != assumed.best_powers.keys():
        wanted, used = (", ".join(x) or "constant settings" for x in (assumed.best_powers, powers))
        return f"it is for {wanted}, and this run has {used}."
    if assumed.monotone and rule.maximum == "none":
        return "it needs Condition (1.9), which monotone=True enforces, and is false without it."
    if not settings.lr or not (settings.beta1 or settings.beta1_power):
        return "it needs lr and beta1 above 0."
    try:
        theorem_settings(name, **powers)
    except ValueError as error:
        return str(error)
    return None
