"""Every optimizer setting that the contract suite covers, each with an independent reference."""

from dataclasses import dataclass, field

import torch

import nearone
from support import loops


@dataclass(frozen=True)
class Variant:
    name: str
    cls: type
    settings: dict = field(default_factory=dict)
    loop: object = None
    """The float64 loop to match. Without one, the reference is torch's class of the same name."""

    @property
    def has_twin(self):
        return self.loop is None

    @property
    def from_zero(self):
        """The settings that start the moments at 0."""
        return {"initial_accumulator_value": 0} if self.cls.__name__ == "Yogi" else {}

    def build(self, params, **changes):
        return self.cls(params, **{"lr": 0.01, **self.settings, **changes})

    def reference(self, params, **changes):
        settings = {"lr": 0.01, **self.settings, **changes}
        if self.has_twin:
            return getattr(torch.optim, self.cls.__name__)(params, **{"foreach": False, **settings})
        if self.cls is nearone.AdamW:
            settings = {"weight_decay": 0.01, "decoupled_weight_decay": True, **settings}
        if "betas" in self.build([torch.zeros(1)]).defaults:
            settings = {"betas": (0.9, 0.999), **settings}
        return loops.Loop(params, self.loop, **settings)


VARIANTS = [
    Variant("adam", nearone.Adam),
    Variant("adam-amsgrad", nearone.Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True}),
    Variant("adamw", nearone.AdamW, {"betas": (0.8, 0.95), "weight_decay": 0.1}),
    Variant("theorem-3.2", nearone.Adam, nearone.theorem_settings("3.2"), loops.algorithm_1),
    Variant("theorem-3.6", nearone.AdamW, nearone.theorem_settings("3.6"), loops.algorithm_1),
]
