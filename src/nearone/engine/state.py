"""Create and check the state of one parameter."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from nearone.engine import packing
from nearone.engine.stages import AVERAGE, StepOptions
from nearone.kernels import layout
from nearone.torch_internals import local

State = dict[str, Any]


def options_for(parameter: Tensor, options: StepOptions) -> StepOptions:
    """torch has no complex integers, so a complex parameter's moments are not packed."""
    return replace(options, packed=None) if options.packed and parameter.is_complex() else options


def buffer_dtype(parameter: Tensor, options: StepOptions, key: str = "") -> torch.dtype:
    """The parameter's dtype unless the group names one, and never float16.

    A copy of the weights is never narrower than they are, and their average has at least 32 bits.
    """
    if key == packing.WORDS:
        return packing.DTYPE
    own = parameter.dtype.to_real()
    real = torch.float32 if key == AVERAGE else options.state_dtype or own
    if key in options.buffers and options.buffers[key].start == "weights":
        real = torch.promote_types(real, own)
    if real == torch.float16 or (parameter.is_complex() and real == torch.bfloat16):
        real = torch.float32  # torch has no complex bfloat16
    return real.to_complex() if parameter.is_complex() else real


def as_counter(value: Any, device: torch.device | str) -> Tensor:
    """Counters are float64, where float32 would stick at 2^24."""
    if isinstance(value, Tensor):
        value = local(value).detach() if value.requires_grad else local(value)
    counter = torch.as_tensor(value, dtype=torch.float64, device=device)
    return counter.reshape(()) if counter.dim() else counter


def check_state(
    state: Mapping[str, Any],
    parameter: Tensor,
    options: StepOptions,
    name: str,
    *,
    is_loaded: bool = False,
) -> None:
    """Raise if the state cannot be this parameter's, whether it is packed or not.

    Unknown tensors in a state that `is_loaded` are another optimizer's. Otherwise a subclass may
    have put them there.
    """
    present = {key: value for key, value in state.items() if value is not None}
    if (packing.WORDS in present) != bool(options.packed):
        options = replace(options, packed=None if options.packed else options.rule.moments())
    buffers = {key: present[key] for key in options.buffers if key in present}
    for key, buffer in buffers.items():
        _check_buffer(buffer, parameter, f"{key!r} of {name}", is_packed=key == packing.WORDS)
    for key in options.counters.keys() & present.keys():
        if isinstance(present[key], Tensor) and present[key].numel() != 1:
            raise ValueError(
                f"The state {key!r} of {name} must be one number, got {present[key].numel()}."
            )
    essential = [key for key, buffer in options.buffers.items() if not buffer.optional]
    known = (AVERAGE, *options.counters)
    foreign = [k for k, v in present.items() if k not in known and _holds_tensors(v)]
    if is_loaded and options.buffers.keys() - {AVERAGE} and foreign and buffers.keys() <= {AVERAGE}:
        raise ValueError(
            f"The state of {name} has {foreign} where {list(options.buffers)} are needed. "
            "Load it into the kind of optimizer that saved it."
        )
    needed = [*essential, *(key for key, x in options.counters.items() if not x.optional)]
    missing = [key for key in needed if key not in present]
    # Averages that restart from 0 under a count that goes on make steps several times too long.
    if essential and missing and (buffers or float(present.get("step", 0)) != 0):
        raise ValueError(
            f"The state of {name} has {list(present)} but lacks {missing}. Use a whole checkpoint "
            "of this kind of optimizer, or clear the parameter's state."
        )


def _holds_tensors(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_tensors, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, Tensor)


def _check_buffer(buffer: Any, parameter: Tensor, what: str, *, is_packed: bool) -> None:
    shape = tuple(buffer.shape) if isinstance(buffer, Tensor) else type(buffer).__name__
    is_right_kind = Tensor.is_complex if parameter.is_complex() else Tensor.is_floating_point
    if is_packed and shape == parameter.shape and buffer.dtype != packing.DTYPE:
        raise ValueError(
            f"The state {what} has been cast from {packing.DTYPE} to {buffer.dtype}, as "
            "torch.optim's load_state_dict does. Load the checkpoint as nearone saved it."
        )
    if shape != parameter.shape or not (is_packed or is_right_kind(buffer)):
        raise ValueError(
            f"The state {what} is {shape} {getattr(buffer, 'dtype', '')}, but the parameter is "
            f"{tuple(parameter.shape)} {parameter.dtype}. Use a checkpoint of this model and this "
            "kind of optimizer, or clear the parameter's state."
        )
    if not layout.has_its_memory(local(buffer)):
        raise RuntimeError(f"The memory of {what} has been freed; restore it first.")


def convert_moments(state: State, parameter: Tensor, options: StepOptions) -> None:
    """Pack or unpack checked moments into new tensors, if `options` has them the other way."""
    moments, is_packed = options.rule.moments(), state.get(packing.WORDS) is not None
    if not moments or is_packed == bool(options.packed):
        return
    keys = moments.first, moments.second
    if is_packed:
        dtype = buffer_dtype(parameter, options)
        m, v = (torch.empty_like(parameter, dtype=dtype) for _ in keys)
        words = state[packing.WORDS].to(parameter.device)
        packing.unpack(words, float(as_counter(state[packing.UNIT], "cpu")), m, v, moments)
        state.update(zip(keys, (m, v), strict=True))
        del state[packing.WORDS], state[packing.UNIT]
    elif state.get(moments.first) is not None:
        m, v = (state[key].to_dense() if state[key].is_sparse else state[key] for key in keys)
        # They are packed where they are, which may be the CPU for a parameter on a full GPU.
        words = torch.empty_like(parameter, dtype=packing.DTYPE, device=m.device)
        t = float(as_counter(state["step"], "cpu"))
        unit = packing.pack(m, v.to(m.device), words, moments, t)
        state[packing.WORDS] = words.to(parameter.device)
        state[packing.UNIT] = as_counter(unit, "cpu")
        del state[moments.first], state[moments.second]


def complete_state(
    state: State, parameter: Tensor, options: StepOptions, counter_device: torch.device | str
) -> dict[str, Tensor]:
    """Add what the state lacks and bring the rest to its dtype. Returns the counters.

    torch's SGD has no `step`, so ours stores one only for a schedule, an average or rounding noise.
    """
    convert_moments(state, parameter, options)
    dtype = buffer_dtype(parameter, options)
    has_stepped = any(state.get(key) is not None for key in options.buffers)
    counters = {}
    for key, counter in options.counters.items():
        first = float(has_stepped) if key == "step" else counter.start
        counters[key] = as_counter(first if state.get(key) is None else state[key], counter_device)
    # 16-bit storage seeds its rounding noise with the step count.
    if options.stores_step or "step" in state or 2 in (dtype.itemsize, parameter.itemsize):
        state.update({key: x for key, x in counters.items() if not is_shared(state.get(key))})

    for key, (start, *_) in options.buffers.items():
        buffer, dtype = state.get(key), buffer_dtype(parameter, options, key)
        if buffer is None and start != "weights":
            value = complex(start, start) if parameter.is_complex() else start
            state[key] = torch.full_like(parameter, value, dtype=dtype)
        elif buffer is None:
            state[key] = copy_like(parameter, parameter.detach(), dtype)
        elif buffer.is_sparse or (
            layout.is_plain(buffer) and layout.geometry(buffer).repeats_elements
        ):
            state[key] = copy_like(parameter, buffer, dtype)
        else:
            state[key] = buffer.to(parameter.device, dtype)
    return counters


def is_shared(counter: Any) -> bool:
    """Whether other processes count in it too, as in A3C, so that it must stay in the state."""
    return isinstance(counter, Tensor) and counter.is_cpu and counter.is_shared()


def copy_like(parameter: Tensor, values: Tensor, dtype: torch.dtype) -> Tensor:
    """A dense copy that is laid out like the parameter."""
    return torch.empty_like(parameter, dtype=dtype).copy_(values.to_dense())
