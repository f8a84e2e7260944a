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
    outside_bounds: bool = False

    @property
    def has_twin(self):
        return self.loop is None

    @property
    def has_moments(self):
        lack = nearone.SGD, nearone.RMSprop, nearone.Adagrad, nearone.ScheduleFreeAdamW
        return self.cls not in lack

    def build(self, params, **changes):
        return self.cls(params, **{"lr": 0.01, **self.settings, **changes})

    def reference(self, params, **changes):
        settings = {"lr": 0.01, **self.settings, **changes}
        if self.has_twin:
            return getattr(torch.optim, self.cls.__name__)(params, **{"foreach": False, **settings})
        if isinstance(self.loop, type):
            return self.loop(params, **settings)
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
    Variant("product", nearone.Adam, {"bias_correction": "product"}, loops.algorithm_1),
    Variant(
        "nadam",
        nearone.NAdam,
        {"momentum_decay": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True},
        outside_bounds=True,
    ),
    Variant("radam", nearone.RAdam, {"betas": (0.9, 0.95), "weight_decay": 0.1}),
    Variant("adamax", nearone.Adamax, {"betas": (0.8, 0.9)}),
    Variant("sgd", nearone.SGD),
    Variant("sgd-momentum", nearone.SGD, {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    Variant("sgd-nesterov", nearone.SGD, {"momentum": 0.4, "nesterov": True}, outside_bounds=True),
    Variant("rmsprop", nearone.RMSprop, {"weight_decay": 0.1}),
    Variant(
        "rmsprop-centered",
        nearone.RMSprop,
        {"centered": True, "momentum": 0.7},
        outside_bounds=True,
    ),
    Variant("adagrad", nearone.Adagrad, {"lr_decay": 0.01, "initial_accumulator_value": 0.1}),
    Variant("yogi", nearone.Yogi, {"weight_decay": 0.1}, loops.yogi),
    Variant(
        "adabelief",
        nearone.AdaBelief,
        {"weight_decay": 0.1, "decoupled_weight_decay": True},
        loops.adabelief,
    ),
    Variant("padam", nearone.Padam, {"lr_power": 0.1}, loops.padam),
    Variant("adafom", nearone.AdaFom, {"lr_power": 0.5}, loops.adafom),
    Variant("generic", nearone.GenericAdam, {"theta": 0.5, "r": 0.8, "s": 0.3}, loops.generic_adam),
    Variant("adamw-ema", nearone.AdamW, {"ema_decay": 0.9}, loops.algorithm_1),
    Variant(
        "schedule-free",
        nearone.ScheduleFreeAdamW,
        {"warmup_steps": 3, "weight_decay": 0.1},
        loops.ScheduleFree,
        outside_bounds=True,
    ),
]
