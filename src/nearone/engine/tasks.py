"""The work on one parameter: its program, its tensors, and the back end that can take them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from nearone.engine.directions import Direction, new_direction
from nearone.engine.observer import Observer
from nearone.engine.parameters import ParameterInfo
from nearone.engine.stages import StepOptions, lookahead_program
from nearone.engine.state import State, complete_state, is_shared, options_for
from nearone.kernels import layout
from nearone.kernels.gpu import batch as gpu
from nearone.kernels.program import VECTOR_DTYPES, Program
from nearone.rules.muon import Muon
from nearone.torch_internals import local

BackEnd = Literal["cpu", "gpu", "torch"]


class Task(NamedTuple):
    """It holds none of the user's tensors but the parameter."""

    info: ParameterInfo
    program: Program
    device: torch.device
    back_end: BackEnd
    others: Sequence[str | Tensor]
    """The program's vectors after the gradient and the weights, and then its counters. Each is a
    key of the parameter's state or, if the state does not hold it, the tensor itself."""
    direction: Direction | None = None
    """Only Muon has one."""
    shared_counters: Sequence[tuple[Tensor, Tensor]] = ()
    """Each counter of the state that is in shared memory, with the program's float64 copy."""

    def tensors(self, gradient: Tensor, weights: Tensor, state: Mapping[str, Any]) -> list[Tensor]:
        return [gradient, weights, *(state[x] if isinstance(x, str) else x for x in self.others)]


class NewTask(NamedTuple):
    task: Task
    tensors: list[Tensor]
    """As they are now."""
    loop_layout: list[int]


def make_task(
    info: ParameterInfo,
    gradient: Tensor,
    state: State,
    options: StepOptions,
    observer: Observer | None,
    back_ends: Collection[str],
) -> NewTask:
    """It completes the parameter's `state`. `back_ends` has the compiled ones that work."""
    weights, options = local(info.parameter), options_for(info.parameter, options)
    scratch = [new_direction(info)] if isinstance(options.rule, Muon) else []
    back_end: BackEnd = "cpu" if weights.is_cpu and "cpu" in back_ends else "torch"
    if "gpu" in back_ends and gpu.is_triton_device(weights.device):
        back_end = "gpu" if layout.geometry(weights).is_dense else "torch"
    # To read a counter on a GPU the host must wait, so only kernels and CUDA graphs keep it there.
    on_device = back_end == "gpu" or (options.capturable and weights.is_cuda)
    counters = complete_state(
        state, info.parameter, options, weights.device if on_device else "cpu"
    )
    counters |= {key: x.clone() for key, x in counters.items() if is_shared(state.get(key))}
    held = [*scratch, *(observer.buffers(info) if observer else [])]
    vectors = [gradient, weights, *(local(state[key]) for key in options.buffers), *held]

    is_compiled = back_end != "torch" and not options.differentiable and kernel_takes(vectors)
    loop_layout = layout.loop_layout(vectors) if is_compiled else []
    if not is_compiled or (back_end == "gpu" and loop_layout):  # only the CPU's follows strides
        back_end = "torch"
    dtypes = tuple(vector.dtype.to_real() for vector in vectors)
    program = options.program(dtypes, observer.statistics if observer else None)
    others = [
        *options.buffers,
        *held,
        *(k if state.get(k) is x else x for k, x in counters.items()),
    ]
    shared = [(state[k], x) for k, x in counters.items() if state.get(k, x) is not x]
    task = Task(info, program, weights.device, back_end, others, shared_counters=shared)
    if isinstance(options.rule, Muon):
        lookahead, settings = lookahead_program(options, dtypes), options.rule.orthogonalization
        task = task._replace(direction=Direction(info, scratch[0], lookahead, settings))
    return NewTask(task, [*vectors, *counters.values()], loop_layout)


def kernel_takes(vectors: Sequence[Tensor]) -> bool:
    shape = vectors[0].shape
    return all(
        layout.is_plain(x) and x.shape == shape and x.dtype.to_real() in VECTOR_DTYPES
        for x in vectors
    )
