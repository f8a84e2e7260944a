"""What all of the optimizers share: checked groups, the step, the average and checkpoints."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, ClassVar, ParamSpec, TypeVar, overload

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from nearone.engine.engine import Engine
from nearone.engine.groups import Group, GroupConfig, common_max_grad_norm
from nearone.engine.signals import DeferredSignals
from nearone.engine.stages import AVERAGE, Average, Decay, StepOptions
from nearone.engine.state import buffer_dtype
from nearone.optim import averages, checkpoints, checks, hazards
from nearone.optim.keywords import KEYWORD_DEFAULTS, Keywords, spell_out_keywords
from nearone.rules import Rule
from nearone.torch_internals import is_profiling, needs_step_wrapper, untraced, without_dynamo

Number = float | Tensor
_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_Torch = torch.optim.Optimizer
"""Called as `_Torch.method(self)`, to skip the overrides of `torch.optim.Adam` and the like, from
which subclasses inherit too."""


class Optimizer(torch.optim.Optimizer):
    """The base of nearone's optimizers. A subclass gives its signature and its `_rule`."""

    keywords: ClassVar[frozenset[str]] = frozenset(Keywords.__annotations__)
    """Those of nearone's keywords that it takes."""
    _takes_sparse: ClassVar[bool] = False
    _is_averaged = False
    """Whether it is inside `averaged()`."""

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if "__init__" in vars(cls):
            cls.keywords = spell_out_keywords(cls.__init__) or cls.keywords

    def __init__(self, params: ParamsT, defaults: Group, keywords: Mapping[str, Any]) -> None:
        for name in keywords.keys() - self.keywords:
            raise TypeError(
                f"{type(self).__name__} has no keyword {name!r}. "
                f"Its additions to torch's are {', '.join(sorted(self.keywords))}."
            )
        self.defaults = defaults | {k: v for k, v in keywords.items() if v != KEYWORD_DEFAULTS[k]}
        self._make_plain(self.defaults)
        checks.checked(self.defaults, self.defaults, initial=True)
        self._start_engine()
        _Torch.__init__(self, params, self.defaults)

    def _start_engine(self) -> None:
        self.engine = Engine(self, takes_sparse=self._takes_sparse)
        self._warned: set[str] = set()
        self._own_defaults = dict(self.defaults)  # what a subclass adds later is not ours to check

    def _rule(self, group: Group) -> Rule:
        """The rule for a copy of a group, whose values have been checked."""
        raise NotImplementedError

    def _values(self, group: Group) -> Group:
        """A checked copy of a group's settings, to which a subclass can add what it implies."""
        return checks.checked(group, self._own_defaults)

    def _configure(self, group: Group) -> GroupConfig:
        values = self._values(group)
        for name in KEYWORD_DEFAULTS.keys() - self.keywords:
            if values[name] != KEYWORD_DEFAULTS[name]:
                raise ValueError(f"{type(self).__name__} has no use for {name}; remove it.")
        rule, eps = self._rule(values), values.get("eps", 1.0)
        decay: Decay = "decoupled" if values.get("decoupled_weight_decay") else "coupled"
        decays = checks.in_use(values.get("weight_decay")) and not rule.applies_decay
        state_dtype, packed = checks.storage(values, rule)
        average = _average_of(values)
        options = StepOptions(
            rule,
            decay=decay if decays else "none",
            maximize=bool(values.get("maximize")),
            clips=values["max_grad_norm"] is not None,
            has_tiny_eps=isinstance(eps, Tensor) or eps < rule.tiny_eps,
            stores_step=rule.stores_step or checks.in_use(values["lr_power"]) or average != "none",
            state_dtype=state_dtype,
            packed=packed,
            average=average,
            differentiable=bool(values.get("differentiable")),
            capturable=bool(values.get("capturable") or values.get("fused")),
        )
        values = {"gradient_scale": 1.0, "weight_decay": 0.0} | values
        scalars = {name: 0.0 if values[name] is None else values[name] for name in options.scalars}
        config = GroupConfig(options, scalars, values["max_grad_norm"])
        for kind, message in hazards.review(config):
            if kind not in self._warned:
                self._warned.add(kind)
                warnings.warn(f"nearone: {message}", stacklevel=2)
        return config

    def _make_plain(self, group: Group) -> None:
        if group.get("state_dtype") is not None:
            group["state_dtype"] = checks.dtype_name(group["state_dtype"])
        for name in group.keys() & {*self.defaults, *KEYWORD_DEFAULTS}:
            group[name] = checkpoints.plain_data(group[name])
        if isinstance(group.get("betas"), list | tuple):
            group["betas"] = tuple(group["betas"])

    def add_param_group(self, param_group: Group) -> None:
        """Add a group of parameters, as in torch. Bad settings raise and add nothing."""
        with self.engine.lock:
            if isinstance(param_group, dict):
                self._make_plain(param_group)
                groups = [self.defaults | param_group, *self.param_groups[:1]]
                common_max_grad_norm(list(map(self._configure, groups)))
            without_dynamo(_Torch.add_param_group)(self, param_group)
            self.engine.given_parameters.add(param_group)

    @property
    def grad_norm(self) -> Tensor | None:
        """The gradient's norm at the last step, before clipping. None without `max_grad_norm`."""
        norm = self.engine.norm
        return None if norm is None else torch.as_tensor(norm, dtype=torch.float64)

    @untraced
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch, but with no `record_function` unless a profiler runs, as that is slow."""
        with self.engine.lock:  # torch can crash if one thread reads a `.grad` that another drops
            if not set_to_none or is_profiling():
                without_dynamo(_Torch.zero_grad)(self, set_to_none)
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
            self._check_can_step()
            with torch.enable_grad():
                loss = closure()
        self._step_engine()
        return loss

    @untraced  # already one fused kernel, and its addresses cannot be traced
    def _step_engine(self) -> None:
        with self.engine.lock:
            self._check_can_step()
            self.engine.step(self.param_groups, self.state, self._configure)

    def _check_can_step(self) -> None:
        if self._is_averaged:
            self._refuse_inside_averaged("step()")

    def _refuse_inside_averaged(self, what: str) -> None:
        if self._is_averaged:
            raise RuntimeError(
                f"{what} cannot run inside `with optimizer.averaged()`, where the parameters hold "
                "the average. Move it out of that block."
            )

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """The parameters hold the averaged weights inside the block, and their own again after it.

        Buffers, such as batch norm's, are not averaged. The optimizer can neither step nor be
        saved inside the block.
        """
        undo = ExitStack()
        try:
            with self.engine.lock, DeferredSignals():
                if not self._is_averaged:
                    self._is_averaged = True
                    undo.callback(setattr, self, "_is_averaged", False)
                    self._swap_in_average(undo)
            yield
        finally:
            with self.engine.lock, DeferredSignals():
                undo.close()

    @property
    def has_average(self) -> bool:
        """Whether it keeps averaged weights, for `averaged()` and `keep_average()`."""
        return self._keeps_ema()

    def keep_average(self) -> None:
        """Put the averaged weights into the parameters for good, as at the end of training."""
        with self.engine.lock, DeferredSignals():
            self._refuse_inside_averaged("keep_average()")
            self._copy_in_average()

    def _swap_in_average(self, undo: ExitStack) -> None:
        for parameter, average in self._emas().items():
            averages.swap_in(average, parameter, undo)

    def _copy_in_average(self) -> None:
        for parameter, average in self._emas().items():
            parameter.detach().copy_(average)

    def _keeps_ema(self) -> bool:
        return any(_average_of(group) != "none" for group in self.param_groups)

    def _emas(self) -> dict[Tensor, Tensor]:
        """By parameter. One that has not been stepped has none, and is its own average."""
        if not self._keeps_ema():
            raise RuntimeError(
                f"This {type(self).__name__} keeps no average of the weights. Build it with "
                "ema_decay=0.999, say, or with ema_power=7."
            )
        found = {}
        for group in self.param_groups:
            options = self._configure(group).options
            for parameter in group["params"] if options.average != "none" else ():
                if AVERAGE in (state := self.state.get(parameter, {})):
                    dtype = buffer_dtype(parameter, options, AVERAGE)
                    found[parameter] = state[AVERAGE] = state[AVERAGE].to(parameter.device, dtype)
        return found

    @staticmethod
    def profile_hook_step(func: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
        """Skip torch's wrapper if there is no hook or profiler: it costs a small model's step."""
        hooked = _Torch.profile_hook_step(func)

        @wraps(func)
        def step(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
            return (hooked if needs_step_wrapper(args[0]) else func)(*args, **kwargs)

        return step

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_inside_averaged("Copying the optimizer")
        return _Torch.__getstate__(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        defaults = dict(state.get("defaults") or self.defaults)
        _Torch.__setstate__(self, state)
        self.defaults = defaults  # torch adds `differentiable`, which not every signature has
        if vars(self).get("engine") is None:
            self._start_engine()
            for group in self.param_groups:
                self.engine.given_parameters.add(group)
        self.engine.drop_plan()
        if self.engine.observer:
            self.engine.observer.optimizer_loaded()

    def state_dict(self) -> dict[str, Any]:
        """As in torch. Its groups hold only plain data, and its step counts are on the CPU."""
        hook = self.register_state_dict_post_hook
        with self.engine.lock, hook(lambda _, saved: checkpoints.portable(saved), prepend=True):
            self._refuse_inside_averaged("state_dict()")
            checkpoint: dict[str, Any] = without_dynamo(_Torch.state_dict)(self)
            if self.engine.observer:
                self.engine.observer.optimizer_saved()
        return checkpoint

    def unpacked_state_dict(self) -> dict[str, Any]:
        """`state_dict()` with packed moments as float32 tensors, which torch's twin can load."""
        with self.engine.lock:
            options = [self._configure(group).options for group in self.param_groups]
            return checkpoints.unpacked(self.state_dict(), options)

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
            live, settings = self.param_groups, {*self.defaults, *KEYWORD_DEFAULTS}
            groups = checkpoints.merged_groups(live, checkpoint["param_groups"], settings)
            # A scheduler's last step can leave these out of range. The next step checks them.
            scheduled = {k: v for k, v in self.defaults.items() if k in ("lr", "betas")}
            configs = [self._configure(group | scheduled) for group in groups]
            common_max_grad_norm(configs)
            options = [config.options for config in configs]
            restored.update(checkpoints.restored_state(checkpoint, options, live, self.state))
            return {"state": {}, "param_groups": groups}

        def install_state(_: Any) -> None:
            self.__setstate__({"state": defaultdict(dict, restored)})

        with (
            self.engine.lock,
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(install_state, prepend=True),
        ):
            self._refuse_inside_averaged("load_state_dict()")
            without_dynamo(_Torch.load_state_dict)(self, state_dict)


def _average_of(group: Group) -> Average:
    if group.get("ema_decay") is not None:
        return "ema_decay"
    return "none" if group.get("ema_power") is None else "ema_power"
