"""The vectors that the monitor keeps for each parameter that is being trained."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn.parameter import is_lazy

from nearone.kernels import layout
from nearone.kernels.eager import slices
from nearone.kernels.program import Floats, Totals, real_view
from nearone.monitor.references import plain_name
from nearone.monitor.statistics import Statistics
from nearone.monitor.totals import Terms, totals_by_position
from nearone.optim.entries import Entry, entries_of
from nearone.optim.shards import Spread, Zero, local, spread_like

Track = dict[str, Tensor]

_COLD = ("origin", "first_w", "head_gradient_sum", "head_momentum_sum")
"""Vectors of the full level that no step touches."""
_POSITIONS = ("anchor", "lowest", "highest", "origin")
"""Vectors that hold values of the weights. The others are sums, which start at 0."""
_STAGGERS = {name: place for place, name in enumerate(Statistics(True, True).vectors, start=1)}


def _dtype(name: str, parameter: Tensor) -> torch.dtype:
    exact = name in _POSITIONS
    return parameter.dtype if exact else torch.promote_types(parameter.dtype, torch.float32)


def _like(name: str, parameter: Tensor) -> Tensor:
    dtype = _dtype(name, parameter)
    if name in _STAGGERS:
        return layout.staggered_zeros_like(parameter, dtype, _STAGGERS[name])
    return torch.zeros_like(parameter, dtype=dtype)


class Tracks:
    """A parameter gets its track at its first step, so frozen layers take no memory."""

    def __init__(
        self, statistics: Statistics, model: torch.nn.Module | None, zero: Zero | None
    ) -> None:
        self._model, self._full, self._zero = model, statistics.full, zero
        self._hot = statistics.vectors
        self._saved = tuple(n for n in self._hot if n != "reference") + _COLD * statistics.full
        self.entries: Sequence[Entry] = []
        self.spread = Spread([])
        self.unweighted: set[int] = set()
        """The tracks that have not moved yet, and so have no `first_w`."""
        self.by_position: dict[int, Track] = {}
        self.reference: Mapping[int, Tensor] = {}

    def whole_model(self, own: Iterable[Entry]) -> list[Entry]:
        """Under ZeRO the optimizer's own parameters are only some of those being trained."""
        return list(entries_of(self._zero.param_groups) if self._zero else own)

    def follow(self, entries: Sequence[Entry]) -> dict[int, int]:
        """Take a new list of all the parameters. Returns where each old position went."""
        places = {id(entry.parameter): entry.position for entry in entries}
        moves = {old.position: places.get(id(old.parameter), old.position) for old in self.entries}
        moved = {moves[position]: track for position, track in self.by_position.items()}
        for position, track in self.by_position.items():
            new = moves[position]
            stays = new < len(entries) and entries[new].parameter.shape == track["anchor"].shape
            if not (stays and moved[new] is track):
                raise _removed_or_resized(self.entries[position])
        self.reference = {moves[position]: x for position, x in self.reference.items()}
        self.unweighted = {moves[position] for position in self.unweighted}
        named = () if self._model is None else self._model.named_parameters()
        names = {id(parameter): plain_name(name) for name, parameter in named}
        self.entries = [e._replace(name=names.get(id(e.parameter), e.name)) for e in entries]
        self.by_position, self.spread = moved, Spread([e.parameter for e in entries], self._zero)
        return moves

    def vectors(self, entry: Entry) -> Track:
        """This process's part of the vectors that a step uses, laid out like the parameter."""
        parameter = entry.parameter.detach()
        track = self.by_position.setdefault(entry.position, {})
        if not track:
            if self._full:
                self.unweighted.add(entry.position)
            for name in self._saved:
                track[name] = _like(name, parameter)
                if name in _POSITIONS:
                    track[name].copy_(parameter)
        elif track["anchor"].shape != parameter.shape:
            raise _removed_or_resized(entry)
        elif not _fits(track["anchor"], parameter):
            track |= {name: _like(name, parameter).copy_(old) for name, old in track.items()}
        if "reference" in self._hot and "reference" not in track:
            given = self.reference.get(entry.position, parameter)
            track["reference"] = _like("reference", parameter).copy_(given)
        return {name: local(track[name]) for name in self._hot}

    def keep_first_w(self, position: int) -> None:
        track = self.by_position[position]
        track["first_w"].copy_(track["w"])
        self.unweighted.remove(position)

    def move_anchor(self) -> None:
        for position, track in self.by_position.items():
            track["anchor"].copy_(self.entries[position].parameter)

    def parts(self, position: int, reference: Tensor | None = None) -> Iterator[SimpleNamespace]:
        """Slices of a track, with the `weights` and a `reference`, which is those by default."""
        track = self.by_position[position]
        weights = self.entries[position].parameter.detach().to(track["anchor"].device)
        given = weights if reference is None else reference.to(weights.device)
        vectors = {**track, "weights": weights, "reference": given}
        for _, part in slices({name: real_view(local(x)) for name, x in vectors.items()}):
            if part["anchor"].numel():
                yield SimpleNamespace(**part)

    def reduce(
        self,
        terms: Terms,
        totals: Totals,
        reference: Mapping[int, Tensor] | None = None,
    ) -> dict[str, Floats]:
        """For each total, an array by position. `terms` gives a slice's terms in the same order."""
        kinds = list(totals.values())
        parts = (
            (position, part)
            for position in self.by_position
            for part in self.parts(position, reference[position] if reference else None)
        )
        table = totals_by_position(parts, terms, kinds, len(self.entries))
        return dict(zip(totals, self.spread.combine(table, kinds), strict=True))

    def names(self) -> tuple[dict[int, str], list[int]]:
        """Of the parameters that are meant to train, and where those never stepped are."""
        tracked = set(self.inventory()["tracked"])
        names = {e.position: e.name for e in self.entries if _is_meant_to_train(e, tracked)}
        return names, [position for position in names if position not in tracked]

    def inventory(self) -> dict[str, list[int]]:
        """The positions that have a track on any process, and those that are unweighted."""
        marks = np.zeros((2, len(self.entries)))
        marks[0, list(self.by_position)] = marks[1, list(self.unweighted)] = 1
        tracked, unweighted = self.spread.combine(marks, ["max", "max"])
        return {
            "tracked": tracked.nonzero()[0].tolist(),
            "unweighted": unweighted.nonzero()[0].tolist(),
        }

    def state_dict(self, tracked: Container[int]) -> dict[str, Tensor]:
        """The same keys at every step, as torch.distributed.checkpoint needs."""
        saved = {}
        for entry in self.entries:
            parameter, position = entry.parameter, entry.position
            track = self.by_position.get(position)
            if _is_meant_to_train(entry, tracked):
                for name in self._saved:
                    vector = track[name].clone() if track else _like(name, parameter.detach())
                    if self._zero:  # the other processes add zeros
                        distributed.all_reduce(vector, group=self._zero.process_group)
                    saved[f"{position}/{name}"] = vector
        return saved

    def saved_tracks(self, saved: Mapping[str, Tensor], positions: list[int]) -> dict[int, Track]:
        """Undo the flattening of `state_dict`."""
        return {at: {name: saved[f"{at}/{name}"] for name in self._saved} for at in positions}

    def load(self, saved: Mapping[int, Track], unweighted: list[int], own: Iterable[Entry]) -> None:
        """Take copies of a checkpoint's tracks, or raise and change nothing."""
        for position, track in saved.items():
            for shape in {vector.shape for vector in track.values()}:
                if position >= len(self.entries) or self.entries[position].parameter.shape != shape:
                    raise ValueError(
                        f"The monitor's checkpoint has a tensor of shape {tuple(shape)} at "
                        f"position {position}, and this optimizer has not. Use a checkpoint of "
                        "this model."
                    )
        owned, tracks = {id(entry.parameter) for entry in own}, {}
        for position, track in saved.items():
            if id(self.entries[position].parameter) in owned:
                parameter = self.entries[position].parameter.detach()
                tracks[position] = {
                    name: _like(name, parameter).copy_(spread_like(vector, parameter))
                    for name, vector in track.items()
                }
        self.by_position, self.unweighted = tracks, set(unweighted).intersection(tracks)


def _is_meant_to_train(entry: Entry, tracked: Container[int]) -> bool:
    parameter = entry.parameter
    return entry.position in tracked or (parameter.requires_grad and not is_lazy(parameter))


def _fits(anchor: Tensor, parameter: Tensor) -> bool:
    same = (anchor.dtype, anchor.device) == (parameter.dtype, parameter.device)
    return same and local(anchor).stride() == layout.dense_strides(local(parameter))


def _removed_or_resized(entry: Entry) -> ValueError:
    return ValueError(
        f"{entry.name} was removed or resized, so the measures have no meaning from here on. "
        "Close the monitor first, and start a new one after."
    )
