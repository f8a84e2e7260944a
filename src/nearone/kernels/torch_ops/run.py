"""Run a program on many tensors with few torch operations.

Tensors go in batches of limited size. A program that has a multi-tensor form for each operation
runs on lists of them, as torch's `foreach` step does. For any other, small tensors are joined end
to end and copied back.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nearone.kernels import layout
from nearone.kernels.program import Floats, Program
from nearone.kernels.torch_ops.instructions import Instructions, instructions
from nearone.kernels.torch_ops.operations import call

Scalars = Sequence[float | Tensor]


class Operands(NamedTuple):
    """One parameter's tensors, in the order of a program's leaves."""

    position: int
    vectors: Sequence[Tensor]
    counters: Sequence[Tensor]


class _Piece(NamedTuple):
    """Some or all of a parameter's elements."""

    row: int
    position: int
    start: int
    vectors: Sequence[Tensor]


def run(
    program: Program, scalars: Scalars, tasks: Sequence[Operands], *, differentiable: bool = False
) -> Floats:
    """Do tasks that are on one device and share no memory. Returns a row of results for each."""
    results = np.empty((len(tasks), len(idle_row := program.idle_row)))
    results[:] = idle_row
    for counts, rows in _by_counts(tasks).items():
        fused = not (differentiable or any(map(torch.is_tensor, (*scalars, *counts))))
        code = instructions(program, fused=fused)
        pieces = [
            _Piece(row, tasks[row].position, *part)
            for row in rows
            for part in _parts(tasks[row].vectors, whole=differentiable)
        ]
        leaves = {"scalar": scalars, "counter": counts}
        with torch.set_grad_enabled(differentiable):
            for batch in _batches(pieces, alone=differentiable):
                outputs = (_on_lists if code.takes_lists else _on_joined)(
                    program, code, leaves, batch
                )
                counters = outputs[len(program.stores) :][: len(counts)]
                if program.terms:
                    _add_results(program, outputs, batch, results)
        with torch.no_grad():
            for index, count in enumerate(counters):
                if not isinstance(count, Tensor):
                    count = torch.scalar_tensor(count, dtype=torch.float64, device="cpu")
                call("copy_", [tasks[row].counters[index] for row in rows], [count] * len(rows))
    return results


def _by_counts(tasks: Sequence[Operands]) -> Mapping[tuple[Any, ...], list[int]]:
    """Tasks with equal counters share their scalars. Counters on a GPU are not read."""
    rows = defaultdict(list)
    for row, task in enumerate(tasks):
        rows[tuple(x.tolist() if x.is_cpu else x for x in task.counters)].append(row)
    return rows


def _parts(vectors: Sequence[Tensor], *, whole: bool) -> Iterator[tuple[int, Sequence[Tensor]]]:
    if vectors[0].is_complex():
        vectors = [torch.view_as_real(vector.resolve_conj()) for vector in vectors]
    if whole or vectors[0].is_sparse:
        return iter([(0, vectors)])
    return layout.slices(vectors)


def _batches(pieces: Sequence[_Piece], *, alone: bool) -> Iterator[list[_Piece]]:
    batch: list[_Piece] = []
    room = 0
    for piece in pieces:
        gradient = piece.vectors[0]
        room -= gradient.numel()
        if room < 0 or alone:
            if batch:
                yield batch
            batch, room = [], layout.slice_limit(gradient) - gradient.numel()
        batch.append(piece)
    yield batch


def _on_lists(
    program: Program, code: Instructions, leaves: Mapping[str, Any], batch: Sequence[_Piece]
) -> list[Any]:
    vectors = list(map(list, zip(*(piece.vectors for piece in batch), strict=True)))
    outputs = code.run({**leaves, "vector": vectors}, {})
    for index, new in zip(program.stores, outputs, strict=False):
        if new is not vectors[index]:
            call("copy_", vectors[index], new)
    return outputs


def _on_joined(
    program: Program, code: Instructions, leaves: Mapping[str, Any], batch: Sequence[_Piece]
) -> list[Any]:
    columns = list(map(list, zip(*(piece.vectors for piece in batch), strict=True)))
    sizes, dtype = [x.numel() for x in columns[0]], program.working_dtype
    wide = [dtype if x.is_floating_point else torch.int32 for x in program.dtypes]
    if len(batch) == 1:
        # Autograd keeps the values that it was given, so it gets copies that no store changes.
        vectors = [x.to(wide[i], copy=torch.is_grad_enabled()) for i, (x,) in enumerate(columns)]
    else:
        vectors = [
            torch.cat([x.reshape(-1) for x in xs]).to(wide[i]) for i, xs in enumerate(columns)
        ]
    first, device = vectors[0], vectors[0].device

    def by_piece(numbers: Any) -> Tensor:
        return torch.from_numpy(np.array(numbers).astype(np.int32)).to(device)

    def broadcast(x: Tensor) -> Tensor:
        if len(batch) == 1:
            return x
        return x.repeat_interleave(by_piece(sizes), output_size=first.numel())

    def position() -> Tensor:
        if (
            len(batch) == 1
        ):  # a scalar on the CPU needs no transfer, which a CUDA graph would refuse
            return torch.tensor(batch[0].position, dtype=torch.int32, device="cpu")
        return by_piece([piece.position for piece in batch])

    def element() -> Tensor:
        index = torch.arange(first.numel(), dtype=torch.int32, device=device).view(first.shape)
        offsets = np.array([piece.start for piece in batch]) - (np.cumsum(sizes) - sizes)
        if len(batch) == 1:
            return index + offsets.astype(np.int32).item()  # type: ignore[no-any-return]
        return index + broadcast(by_piece(offsets))

    def where(condition: Any, chosen: Any, otherwise: Any) -> Tensor:
        """Always a whole tensor, even where a scalar is chosen."""
        if not isinstance(condition, Tensor):
            chosen = chosen if condition else otherwise
        if not isinstance(chosen, Tensor):
            chosen = first.new_full((), chosen)
        if isinstance(condition, Tensor):
            chosen = torch.where(condition, chosen, otherwise)
        return chosen.to(dtype).expand_as(first)  # type: ignore[no-any-return]

    overrides: dict[str, Callable[..., Tensor]] = {
        "where": where,
        "position": position,
        "element": element,
        "broadcast": broadcast,
        "from_bits": lambda bits: bits.view(torch.float32).to(dtype),
    }
    outputs = code.run({**leaves, "vector": vectors}, overrides)
    first_term = len(outputs) - len(program.terms)
    with torch.no_grad():  # before the stores, as a term may be a vector's old value
        outputs[first_term:] = [
            term.clone() if any(term is x for x in vectors) else term
            for term in outputs[first_term:]
        ]
    for index, new in zip(program.stores, outputs, strict=False):
        if len(batch) == 1:
            columns[index][0].copy_(new)
        else:
            parts = new.to(columns[index][0].dtype).split(sizes)
            call("copy_", columns[index], list(map(Tensor.view_as, parts, columns[index])))
    return outputs


@torch.no_grad()
def _add_results(
    program: Program, outputs: Sequence[Any], batch: Sequence[_Piece], results: Floats
) -> None:
    """Reduce each piece's terms into its row. Those of one kind of reduction are taken together."""
    first_term, count = len(outputs) - len(program.terms), len(program.reported)
    reported = outputs[first_term - count : first_term]
    results[[piece.row for piece in batch], :count] = list(map(float, reported))
    filled = [piece for piece in batch if piece.vectors[0].numel()]
    if not filled:
        return
    sizes, rows = [piece.vectors[0].numel() for piece in filled], [piece.row for piece in filled]
    like: dict[str, Any] = {"dtype": program.working_dtype, "device": filled[0].vectors[0].device}
    terms = [
        torch.as_tensor(x, **like).reshape(-1).expand(sum(sizes)) for x in outputs[first_term:]
    ]
    for reduction in set(program.reductions):
        columns = [i for i, each in enumerate(program.reductions) if each is reduction]
        parts = torch.stack([terms[column] for column in columns]).split(sizes, dim=1)
        totals = torch.stack([reduction.torch(part, 1) for part in parts]).cpu().numpy()
        with np.errstate(invalid="ignore"):
            reduction.numpy.at(results, np.ix_(np.array(rows), np.add(columns, count)), totals)
