"""Which bounds a run's settings and history still allow, and why not the others."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
import torch

from nearone import theory
from nearone.engine.groups import GroupTable
from nearone.engine.parameters import ParameterInfo
from nearone.engine.stages import StepOptions
from nearone.kernels.program import Floats
from nearone.monitor.step_table import StepTable
from nearone.rules import Assumption
from nearone.theorems import THEOREMS, theorem_settings

Scope = Literal["rule", "path", "rounding", "beta1", "average", "theorems"]
"""What a bound can rest on: a step along m / h, no other movement of the weights, negligible
rounding, one β1 for all weights, an m that averages the run's own gradients, and the theorems'
further conditions. Checkpoints store these names."""

THEOREM_SCOPES = get_args(Scope)
_VARIED = "the settings differ between groups, or were changed during the run."
_POWERS = ("lr_power", "beta1_power", "beta2_power")
_SETTINGS = ("lr", "beta1", "beta2", "eps", "weight_decay", *_POWERS)
_SAME_SUM = 1e-4  # one sum of squares, taken by two back ends
_NEGLIGIBLE = 1e-12  # a rate or a decay that rounding has left below 0


@dataclass
class Conditions:
    broken: dict[str, str] = field(default_factory=dict)
    """For each scope or theorem that fails, the first reason."""
    settings: dict[str, float] = field(default_factory=dict)
    """The first group's numbers at the first step."""
    maximum: str = "none"
    """Which running maximum of v its rule had then."""
    keeps_state: bool = False
    counts_steps: bool = False
    distances: list[float] = field(default_factory=list)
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

    @property
    def head_steps(self) -> int:
        """The steps that the theorems leave out: the first one, and for Theorem 3.2 two."""
        return 2 if "3.2" not in self.broken else 1

    def see_plan(self, infos: Sequence[ParameterInfo], groups: GroupTable) -> None:
        if any(info.parameter.dtype.to_real().itemsize == 2 for info in infos):
            self.fail(
                "rounding", "16-bit weights are moved by rounding too, which it does not cover."
            )
        if any(groups.tensors):
            self.fail("theorems", "a setting is a tensor that is not read back.")
        for group in sorted({info.group for info in infos}):
            self._see_group(
                groups.options[group], _settings(groups, group), bool(groups.tensors[group])
            )

    def _see_group(self, options: StepOptions, settings: dict[str, float], unread: bool) -> None:
        meets, maximum = options.rule.assumptions(), getattr(options.rule, "maximum", "none")
        if Assumption.STEPS_ALONG_MOMENTUM not in meets:
            self.fail(
                "rule", "it assumes a step along the momentum, which this rule does not take."
            )
        if Assumption.AVERAGES_GRADIENTS not in meets:
            self.fail("average", "m is not a plain average of the gradients.")
        if options.state_dtype == torch.bfloat16:
            self.fail("average", "m is rounded to 16 bits.")
        if not self.settings:
            self.settings, self.maximum = settings, maximum
            self.keeps_state, self.counts_steps = bool(options.buffers), options.stores_step
        if (settings, maximum) != (self.settings, self.maximum):
            self.fail("theorems", _VARIED)
        elif not unread:
            mismatches = {name: _mismatch(name, options, settings) for name in THEOREMS}
            self.broken = {name: why for name, why in mismatches.items() if why} | self.broken

    def see_settings(self, groups: GroupTable, used: Sequence[int]) -> None:
        if any(_settings(groups, group) != self.settings for group in used):
            self.fail("theorems", _VARIED)

    def see_steps(self, table: StepTable, *, are_first: bool) -> None:
        k, stepped_before = table.scalars, ~np.isnan(self._distances(table))
        trained = stepped_before | table.active.any(axis=0)
        joined_late = not are_first and not stepped_before[trained].all()
        if joined_late or not table.active[:, trained].all():
            self.fail("beta1", "some tensors had no gradient at some steps.")
        if (np.fmax.reduce(k.gap1, axis=1) > np.fmin.reduce(k.gap1, axis=1)).any():
            self.fail("beta1", "beta1 differs between tensors.")
        if are_first and (k.t[0, table.active[0]] != 1).any():
            self.fail("average", "the optimizer had taken steps before the monitor began.")
        later = table.active & (table.steps > 1)[:, None]
        out_of_step = k.t != table.steps[:, None] if self.counts_steps else k.t == 1
        if self.keeps_state and (later & out_of_step).any():
            self.fail(
                "average", "the optimizer's state is not from the same steps as the monitor's."
            )
        reach = table.w_over_h * table.by_tensor["max_h"] * table.by_tensor["distance_before"]
        if self.maximum == "corrected" and (table.by_tensor["slack"] > _SAME_SUM * reach).any():
            self.fail("theorems", "the running maximum was lowered from outside.")
        if (table.by_tensor["min_h"] < 0).any():
            self.fail("rule", "the momentum is above 1.")
        if (np.fmin(np.fmin(k.lr, k.decoupled_decay), 1 - k.gap1) < -_NEGLIGIBLE).any():
            self.fail("rule", "the rate, the decay or the momentum was negative.")
        self._see_distances(table)

    def _distances(self, table: StepTable) -> Floats:
        return np.array(self.distances or [math.nan] * table.active.shape[1])

    def _see_distances(self, table: StepTable) -> None:
        """A step must find each tensor where its last step left it."""
        after = np.vstack([self._distances(table), table.by_tensor["distance_after"]])
        rows = np.arange(1, len(after))[:, None] * table.active
        latest = np.vstack([np.zeros_like(rows[0]), np.maximum.accumulate(rows)])
        left = np.take_along_axis(after, latest, axis=0)
        found = table.by_tensor["distance_before"]
        if (table.active & (abs(found - left[:-1]) > _SAME_SUM * found + 1e-30)).any():
            self.fail("path", "something other than the optimizer moved the weights.")
        self.distances = left[-1].tolist()

    def anchor_moved(self) -> None:
        self.distances = [0 * distance for distance in self.distances]

    def renumber(self, moves: Mapping[int, int], tensor_count: int) -> None:
        moved = {moves[old]: x for old, x in enumerate(self.distances) if not math.isnan(x)}
        self.distances = [moved.get(position, math.nan) for position in range(tensor_count)]

    def theory_settings(self) -> theory.Settings:
        lr, beta1, beta2 = (self.settings[name] for name in ("lr", "beta1", "beta2"))
        powers = {name: self.settings[name] or None for name in _POWERS}
        return theory.Settings(lr=lr, beta1=beta1, beta2=beta2, **powers)


def _settings(groups: GroupTable, group: int) -> dict[str, float]:
    scalars = groups.named_scalars(group)
    return {name: scalars.get(name, 0.0) for name in _SETTINGS}


def _mismatch(name: str, options: StepOptions, settings: Mapping[str, float]) -> str | None:
    """Why a group's settings are not those of a theorem."""
    assumed = THEOREMS[name]
    if Assumption.IS_ALGORITHM_1 not in options.rule.assumptions():
        return "it covers only Adam, with its usual bias correction."
    if options.decay == "decoupled":
        return "it assumes no decoupled weight decay."
    if settings["eps"]:
        return f"it assumes eps=0, and eps is {settings['eps']:g}."
    powers = {power: settings[power] for power in _POWERS if settings[power]}
    if powers.keys() != assumed.best_powers.keys():
        wanted, used = (", ".join(x) or "constant settings" for x in (assumed.best_powers, powers))
        return f"it is for {wanted}, and this run has {used}."
    if assumed.monotone and getattr(options.rule, "maximum", "none") == "none":
        return "it needs Condition (1.9), which monotone=True enforces, and is false without it."
    if not settings["lr"] or not (settings["beta1"] or settings["beta1_power"]):
        return "it needs lr and beta1 above 0."
    try:
        theorem_settings(name, **powers)
    except ValueError as error:
        return str(error)
    return None
