"""Totals of elementwise terms over many tensors, outside the step."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nearone.kernels import layout
from nearone.kernels.program import Floats
from nearone.kernels.reductions import Reduction

Terms = Callable[[Any], Sequence[Tensor]]
"""From buffers, as attributes, to one tensor of their shape for each total."""
Part = tuple[int, SimpleNamespace]
"""A position, and matching slices of its buffers."""

# Calling torch costs more than a small slice's arithmetic, so those are worked on together.
_SMALL, _MOST_JOINED = 2048, 128


def totals_by_position(
    parts: Iterable[Part], terms: Terms, kinds: Sequence[Reduction], position_count: int
) -> Floats:
    """A row for each of `kinds`, and a column for each position."""
    table = np.array([[kind.identity] * position_count for kind in kinds])
    for batch in _batches(parts):
        positions, slices = zip(*batch, strict=True)
        for row, kind, totals in zip(table, kinds, _totals(slices, terms, kinds), strict=True):
            kind.numpy.at(row, list(positions), totals)
    return table


def _batches(parts: Iterable[Part]) -> Iterator[list[Part]]:
    waiting: dict[object, list[Part]] = defaultdict(list)
    for part in parts:
        anchor, reference = part[1].anchor, part[1].reference
        if anchor.numel() > _SMALL or not layout.is_plain(anchor):
            yield [part]
            continue
        sort = anchor.device, anchor.dtype, reference.dtype
        waiting[sort].append(part)
        if len(waiting[sort]) == _MOST_JOINED:
            yield waiting.pop(sort)
    yield from waiting.values()


def _totals(
    slices: Sequence[SimpleNamespace], terms: Terms, kinds: Sequence[Reduction]
) -> list[Any]:
    """For each of `kinds`, the slices' totals."""
    if len(slices) == 1:
        totals = [kind.torch(x) for kind, x in zip(kinds, terms(slices[0]), strict=True)]
        return torch.stack(totals).tolist()
    starts = np.cumsum([0] + [each.anchor.numel() for each in slices[:-1]])
    rows = torch.stack(list(terms(_Joined(slices)))).cpu().double().numpy()
    return [kind.numpy.reduceat(row, starts) for kind, row in zip(kinds, rows, strict=True)]


class _Joined:
    """The slices end to end. A buffer is joined when it is first asked for."""

    def __init__(self, slices: Sequence[SimpleNamespace]) -> None:
        self._slices = slices

    def __getattr__(self, name: str) -> Tensor:
        joined = torch.cat([getattr(each, name).flatten() for each in self._slices])
        setattr(self, name, joined)
        return joined
