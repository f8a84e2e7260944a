"""Find the optimizer inside a trainer's wrappers, and hear of its `zero_grad`."""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from nearone.monitor.observer import StepObserver
from nearone.torch_internals import untraced


def class_name(optimizer: object) -> str:
    return f"{type(optimizer).__module__}.{type(optimizer).__name__}"


def unwrapped(given: Any) -> tuple[Any, torch.optim.Optimizer]:
    """The optimizer whose `zero_grad` a loop reaches, and the one that steps.

    accelerate's and Lightning's wrappers keep the real one as `optimizer`; ZeRO as `optim`.
    """
    while hasattr(given, "optimizer"):
        given = given.optimizer
    optimizer = getattr(given, "optim", given)
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"A monitor watches a torch.optim.Optimizer, and got {class_name(given)}.")
    return given, optimizer


def watch_zero_grad(optimizer: Any, observer: StepObserver) -> Callable[[], None]:
    """torch has no hook for it, so it is wrapped, as LR schedulers wrap `step`. Gives the undo."""
    owner, own = weakref.ref(optimizer), vars(optimizer).get("zero_grad")
    method = type(optimizer).zero_grad

    @untraced
    @wraps(method)
    def zero_grad(*arguments: Any, **keywords: Any) -> Any:
        if not observer.is_closed:  # another library may have wrapped this, and so kept it
            observer.before_zero_grad()
        result = own(*arguments, **keywords) if own else method(owner(), *arguments, **keywords)
        observer.after_zero_grad()
        return result

    def undo() -> None:
        if (alive := owner()) and not own and alive.zero_grad is zero_grad:
            del alive.zero_grad

    optimizer.zero_grad = zero_grad
    return undo
