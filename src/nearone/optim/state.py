"""Create, check and restore the state of one parameter."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nearone.kernels import eager, layout
from nearone.optim.programs import Method
from nearone.optim.shards import local
from nearone.rules import OPTIONAL_STATE
from nearone.schedules import Settings

State = dict[str, Any]
_COUNTERS = ("step", "bias_correction1", "bias_correction2")


def vector_dtype(parameter: Tensor, method: Method) -> torch.dtype:
    """The parameter's dtype unless the group names one, and never float16."""
    real = method.state_dtype or parameter.dtype.to_real()
    if real == torch.float16 or (parameter.is_complex() and real == torch.bfloat16):
        real = torch.float32  # torch has no complex bfloat16
    return real.to_complex() if parameter.is_complex() else real


def _counter(value: Any, parameter: Tensor) -> Tensor:
    """Counters are float64, where float32 would stick at 2^24. On a card they stay on it."""
    device = parameter.device if parameter.is_cuda else torch.device("cpu")
    if isinstance(value, Tensor):
        value = local(value).detach() if value.requires_grad else local(value)
    counter = torch.as_tensor(value, dtype=torch.float64, device=device)
    return counter.reshape(()) if counter.dim() else counter


def stored_counters(parameter: Tensor, method: Method) -> tuple[str, ...]:
    """torch's SGD has no `step`, so ours stores one only for a schedule or for rounding noise."""
    rounds = 2 in (parameter.dtype.itemsize, vector_dtype(parameter, method).itemsize)
    return method.schedule.counters if method.stores_step or rounds else ()


def is_complete(state: Mapping[str, Any], parameter: Tensor, method: Method) -> bool:
    needed = (*method.rule.initial_state(), *stored_counters(parameter, method))
    return all(state.get(key) is not None for key in needed)


def check(state: Mapping[str, Any], parameter: Tensor, method: Method, name: str) -> None:
    """Raise if the state cannot be this parameter's."""
    keys = method.rule.initial_state()
    vectors = {key: state[key] for key in keys if state.get(key) is not None}
    for key, vector in vectors.items():
        shape = tuple(vector.shape) if isinstance(vector, Tensor) else type(vector).__name__
        if shape != parameter.shape or vector.is_complex() != parameter.is_complex():
            raise ValueError(
                f"The state {key!r} of {name} is {shape} {getattr(vector, 'dtype', '')}, but the "
                f"parameter is {tuple(parameter.shape)} {parameter.dtype}. Use a checkpoint of "
                "this model, or clear the parameter's state."
            )
        if not layout.has_its_memory(local(vector)):
            raise RuntimeError(f"The memory of {key!r} of {name} has been freed; restore it first.")
    foreign = [k for k, v in state.items() if isinstance(v, Tensor) and k not in _COUNTERS]
    if keys and foreign and not vectors:
        raise ValueError(
            f"The state of {name} has {foreign} where {list(keys)} are needed. "
            "Load it into the kind of optimizer that saved it."
        )
    essential = [key for key in keys if key not in OPTIONAL_STATE]
    missing = [key for key in (*essential, "step") if state.get(key) is None]
    if vectors and essential and missing:
        raise ValueError(
            f"The state of {name} has {list(vectors)} but lacks {missing}. Use a whole checkpoint "
            "of this kind of optimizer, or clear the parameter's state."
        )
    step = state.get("step")
    if isinstance(step, Tensor) and step.numel() != 1:
        raise ValueError(f"The state 'step' of {name} must be one number, got {step.numel()}.")


def complete(
    state: State, parameter: Tensor, method: Method, settings: Settings
) -> dict[str, Tensor]:
    """Add what the method lacks and bring the rest to its dtype. Returns the counters."""
    starts = method.rule.initial_state()
    has_stepped = any(state.get(key) is not None for key in starts)
    counters = {"step": _counter(state.get("step", float(has_stepped)), parameter)}
    for index, key in enumerate(method.schedule.counters[1:]):
        saved = state.get(key)
        if saved is None:
            saved = _corrections_so_far(method, settings, float(counters["step"]))[index]
        counters[key] = _counter(saved, parameter)
    if "step" in state or stored_counters(parameter, method):
        state.update(counters)

    dtype = vector_dtype(parameter, method)
    for key, start in starts.items():
        if state.get(key) is None:
            value = complex(start, start) if parameter.is_complex() else start
            state[key] = torch.full_like(parameter, value, dtype=dtype)
        elif state[key].is_sparse:
            state[key] = _laid_out_like(parameter, state[key], dtype)
        else:
            state[key] = state[key].to(parameter.device, dtype)
    return counters


def _corrections_so_far(method: Method, settings: Settings, steps: float) -> tuple[Any, Any]:
    """For a state that never kept the products, assume that the betas have not changed."""
    if steps == 0:
        return 0.0, 0.0
    by_power = replace(method.schedule, correction="power")
    k, _ = by_power.advance(eager.XP, settings, {"step": steps - 1})
    return k.c, k.q


def _laid_out_like(parameter: Tensor, saved: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.empty_like(parameter, dtype=dtype).copy_(saved.to_dense())


def restored(
    saved: Mapping[str, Any], live: Mapping[str, Any], parameter: Tensor, method: Method, name: str
) -> State:
    """A checkpoint's state for a parameter, checked, and sharing no memory with another's."""
    check(saved, parameter, method, name)
    state = {key: value for key, value in saved.items() if value is not None}
    for key, value in state.items():
        if key in _COUNTERS:
            state[key] = counter = _counter(value, parameter).clone()
            if not 0 <= counter.item() < math.inf:
                raise ValueError(
                    f"The checkpoint's {key!r} of {name} is {counter.item()}, which no run can "
                    "reach. It is damaged; use another."
                )
        elif value is live.get(key) or not isinstance(value, Tensor):
            continue  # torch.distributed.checkpoint loads into the live tensors
        elif key in method.rule.initial_state():
            state[key] = _laid_out_like(parameter, value, vector_dtype(parameter, method))
        else:
            state[key] = value.to(parameter.device, copy=True)
    return state
