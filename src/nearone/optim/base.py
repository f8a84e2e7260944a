"""What all of the optimizers share: groups, checks, the step and checkpoints."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, ClassVar, NamedTuple, ParamSpec, TypedDict, TypeVar, overload

import torch
from torch import Tensor
from torch.optim import optimizer as torch_optimizer
from torch.optim.optimizer import ParamsT

from nearone import rules
from nearone.optim import checkpoints, checks, clipping, hazards, interrupts, shards, stepping
from nearone.optim.groups import Group, Reading, common_max_grad_norm
from nearone.optim.plan import Observer, Plan, Work
from nearone.optim.programs import Method
from nearone.optim.untraced import untraced
from nearone.schedules import Correction, Schedule, Settings

Number = float | Tensor
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class Keywords(TypedDict, total=False):
    """Our additions that every optimizer takes."""

    lr_power: float | None
    state_dtype: torch.dtype | str | None
    max_grad_norm: float | None


class MomentKeywords(Keywords, total=False):
    """Our additions for the optimizers that keep Adam's two averages."""

    beta1_power: float | None
    beta2_power: float | None
    monotone: bool
    bias_correction: Correction


class Preset(NamedTuple):
    """An optimizer's own part of a group's reading. The base class adds rate, decay and powers."""

    rule: rules.Rule
    settings: Settings
    schedule: Schedule = Schedule()
    stores_step: bool = True


class Optimizer(torch.optim.Optimizer):
    """The base of nearone's optimizers. A subclass gives its signature and its `_preset`."""

    _keywords: ClassVar[frozenset[str]] = frozenset(Keywords.__annotations__)
    _takes_sparse: ClassVar[bool] = False

    def __init__(self, params: ParamsT, defaults: Group, keywords: Mapping[str, Any]) -> None:
        for name in keywords.keys() - self._keywords:
            raise TypeError(
                f"{type(self).__name__} has no keyword {name!r}. "
                f"Its additions to torch's are {', '.join(sorted(self._keywords))}."
            )
        used = {k: v for k, v in keywords.items() if v != checks.KEYWORD_DEFAULTS[k]}
        defaults = _as_plain_data(defaults | used)
        checks.checked(defaults, defaults)
        self._reset()
        super().__init__(params, defaults)

    def _reset(self) -> None:
        self._plan: Plan | None = None
        self._observer: Observer | None = None
        self._warned: set[str] = set()
        self._clipper = clipping.Clipper()
        self._zero = shards.calling_zero()

    def _preset(self, group: Group) -> Preset:
        """The rule and its numbers, for a group whose values have been checked."""
        raise NotImplementedError

    def _read(self, group: Group) -> Reading:
        values = checks.checked(group, self.defaults)
        for name in checks.KEYWORD_DEFAULTS.keys() - self._keywords:
            if values[name] != checks.KEYWORD_DEFAULTS[name]:
                raise ValueError(f"{type(self).__name__} has no use for {name}; remove it.")
        rule, settings, schedule, stores_step = self._preset(values)
        shared = ("lr", "weight_decay", "lr_power", "beta1_power", "beta2_power")
        settings = settings._replace(**{k: values[k] for k in shared if values[k] is not None})
        decay: rules.Decay = "decoupled" if values.get("decoupled_weight_decay") else "coupled"
        method = Method(
            rule=rule,
            schedule=schedule,
            decay=decay if checks.in_use(settings.weight_decay) else "none",
            maximize=bool(values["maximize"]),
            clipped=values["max_grad_norm"] is not None,
            tracked=bool(values.get("differentiable")),
            stores_step=stores_step or checks.in_use(settings.lr_power),
            state_dtype=values["state_dtype"],
        )
        for kind, message in hazards.review(method, settings):
            if kind not in self._warned:
                self._warned.add(kind)
                warnings.warn(f"nearone: {message}", stacklevel=2)
        return Reading(method, settings, values["max_grad_norm"])

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, as in torch. Bad settings raise and add nothing."""
        if isinstance(param_group, dict):
            reading = self._read(self.defaults | _as_plain_data(param_group))
            common_max_grad_norm([reading, *map(self._read, self.param_groups[:1])])
        super().add_param_group(param_group)

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradient's norm at the last step, before clipping. None without `max_grad_norm`."""
        norm = self._clipper.norm
        return None if norm is None else torch.as_tensor(norm, dtype=torch.float64)

    @untraced
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch, less its marker for an idle profiler, which costs a small model's step."""
        if not set_to_none or torch.autograd.profiler._is_profiler_enabled:
            super().zero_grad(set_to_none)
            return
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad = None

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], _Result]) -> _Result: ...
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A closure is called first, with gradients on, and its result returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._step()
        return loss

    @untraced  # already one fused kernel, and its addresses cannot be traced
    def _step(self) -> None:
        may_be_rehearsal = self._observer and (self._plan is None or not self.state)
        if may_be_rehearsal and shards.is_checkpoint_rehearsal():
            self._step_unobserved()
            return
        plan, work = self._checked_work()
        if plan.groups.max_grad_norm is None:
            self._clipper.norm = None
            self._run(plan, work, None)
            return
        scale = self._clipper.scale(plan, work, plan.groups.max_grad_norm)
        if isinstance(scale, Tensor) or not math.isnan(scale):
            self._run(plan, work, scale)
        else:
            for parameter in work.fresh:
                self.state.pop(parameter, None)
            if self._observer:
                self._observer.skipped(work.gradients)
        self._clipper.warn_of_skips()

    def _run(self, plan: Plan, work: Work, scale: float | Tensor | None) -> None:
        observer, fused = self._observer, work.fused
        if not (observer or work.eager) and len(fused) == 1 and fused[0].card is None:
            stepping.run(plan, work, scale)  # one native call, which nothing can interrupt
            return
        with interrupts.Deferred():
            results = stepping.run(plan, work, scale)
            if observer:
                if isinstance(scale, Tensor):
                    clipping.mark_skipped(work)
                observer.stepped(results)

    def _step_unobserved(self) -> None:
        observer, self._observer = self._observer, None
        try:
            self._step()
        finally:
            self._observe(observer)

    def _checked_work(self) -> tuple[Plan, Work]:
        plan, groups = self._plan, self.param_groups
        if plan and (work := plan.confirm(groups, self.state, self._read)):
            return plan, work
        self._plan = None
        plan = Plan(
            groups,
            self._read,
            self._observer,
            takes_sparse=self._takes_sparse,
            zero=self._zero,
        )
        work = plan.start(groups, self.state)
        self._plan = plan
        return plan, work

    def _observe(self, observer: Observer | None) -> None:
        """Take the observer's sums, with its current vectors, from the next step on."""
        self._observer, self._plan = observer, None

    @staticmethod
    def profile_hook_step(func: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        """torch's wrapper, passed by when idle: it costs as much as a small model's whole step."""
        hooked = torch.optim.Optimizer.profile_hook_step(func)

        @wraps(func)
        def step(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            optimizer: Any = args[0]
            needed = (
                optimizer._optimizer_step_pre_hooks
                or optimizer._optimizer_step_post_hooks
                or torch_optimizer._global_optimizer_pre_hooks
                or torch_optimizer._global_optimizer_post_hooks
                or torch.autograd.profiler._is_profiler_enabled
            )
            return (hooked if needed else func)(*args, **kwargs)

        return step

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = dict(state.get("defaults") or self.defaults)
        super().__setstate__(state)
        self.defaults = defaults  # torch adds `differentiable`, which not every signature has
        if not hasattr(self, "_plan"):
            self._reset()
        self._plan = None

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a checkpoint of this optimizer or of its twin in torch, or raise and change nothing.

        Settings that the checkpoint lacks keep their values.
        """
        if not isinstance(state_dict, Mapping):
            checkpoints.check_form(state_dict)
        restored: dict[Any, Any] = {}

        # torch would cast all state to the parameters' dtype, so it is handed only the groups.
        def take_state(_: Any, checkpoint: dict[str, Any]) -> dict[str, Any]:
            checkpoints.check_form(checkpoint)  # after the user's hooks, which may unwrap it
            live, settings = self.param_groups, {*self.defaults, *checks.KEYWORD_DEFAULTS}
            groups = checkpoints.merged_groups(live, checkpoint["param_groups"], settings)
            # A scheduler's last step can leave these out of range. The next step checks them.
            scheduled = {k: v for k, v in self.defaults.items() if k in ("lr", "betas")}
            readings = [self._read(group | scheduled) for group in groups]
            common_max_grad_norm(readings)
            restored.update(checkpoints.restored_state(checkpoint, readings, live, self.state))
            return {"state": {}, "param_groups": groups}

        def install_state(_: Any) -> None:
            self.__setstate__({"state": defaultdict(dict, restored)})

        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(install_state, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _as_plain_data(group: Group) -> Group:
    if group.get("state_dtype") is not None:
        group["state_dtype"] = checks.dtype_name(group["state_dtype"])
    return group
