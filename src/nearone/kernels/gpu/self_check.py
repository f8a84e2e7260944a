"""Try each new GPU kernel on small tensors against torch operations, before it gets the user's."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nearone.kernels.gpu.batch import GpuBatch
from nearone.kernels.program import LR_COLUMN, SCALE_COLUMN, TASK, KernelError, Program, TaskTables
from nearone.kernels.torch_ops import run as torch_ops

_passed: set[tuple[object, ...]] = set()


def check_once(batch: GpuBatch, tasks: TaskTables) -> None:
    """Raise `KernelError` if the batch's kernels cannot run on its device, or are wrong there."""
    if (key := (*batch.programs, batch.device)) in _passed:
        return
    groups = {tasks.programs[row["program"]]: row["group"] for row in tasks.rows}
    scalars = tasks.scalars[[groups[program] for program in batch.programs]]
    scalars[:, SCALE_COLUMN], scalars[:, LR_COLUMN] = (
        0.5,
        0.1,
    )  # a warm-up's 0 would hide everything
    generator = torch.Generator().manual_seed(0)
    # A whole tile and a ragged one take different paths, and their totals must be combined.
    samples = [_sample(program, batch.kernels.tile + 5, generator) for program in batch.programs]
    copies = [[tensor.to(batch.device, copy=True) for tensor in sample] for sample in samples]

    rows = [(i, i, i, len(x[0]), i * len(x), -1) for i, x in enumerate(samples)]
    addresses = np.array([tensor.data_ptr() for copy in copies for tensor in copy])
    trial_tasks = TaskTables(
        np.array(rows, TASK), batch.programs, addresses, addresses[:0], scalars
    )
    trial = GpuBatch(trial_tasks, batch.device)
    trial.run()
    results = trial.combine().cpu()

    for index, (program, sample) in enumerate(zip(batch.programs, samples, strict=True)):
        count = len(program.dtypes)
        operands = torch_ops.Operands(index, sample[:count], sample[count:])
        expected = torch_ops.run(program, scalars[index].tolist(), [operands])[0]
        same_totals = np.allclose(results[index], expected, rtol=2e-2, atol=1e-2, equal_nan=True)
        if not (same_totals and all(map(_agree, copies[index], sample))):
            raise KernelError("gpu", "the Triton kernel's results differ from torch's on this GPU")
    _passed.add(key)


def _sample(program: Program, size: int, generator: torch.Generator) -> Sequence[Tensor]:
    """Vectors and counters on the CPU. The state is positive, as a second moment must be."""
    vectors = torch.rand(len(program.dtypes), size, generator=generator, device="cpu")
    vectors[:2], vectors[2:] = 4 * vectors[:2] - 2, 0.5 + 0.1 * vectors[2:]
    counts = [9.0, *[0.5] * len(program.counters)][: len(program.counters)]
    return [
        *(_stored(vector, dtype) for vector, dtype in zip(vectors, program.dtypes, strict=True)),
        *(torch.tensor(count, dtype=torch.float64, device="cpu") for count in counts),
    ]


def _stored(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Integers are the upper halves of floats of either sign, which makes them packed moments."""
    if dtype.is_floating_point:
        return values.to(dtype)
    bits = values.view(torch.int32)
    return ((bits >> 16) ^ (bits & 0x801F)).to(dtype)


def _agree(actual: Tensor, expected: Tensor) -> bool:
    """A difference in float32's last bit can send a stochastic rounding the other way."""
    if not expected.is_floating_point():
        return int((actual.cpu() != expected).sum()) <= len(expected) // 100
    tolerance = max(2 * torch.finfo(expected.dtype).eps, 1e-4)
    return torch.allclose(actual.cpu().double(), expected.double(), rtol=tolerance, atol=1e-4)
