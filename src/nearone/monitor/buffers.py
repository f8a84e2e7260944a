"""The tensors that the monitor keeps for each parameter that is being trained."""

import weakref
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from torch import Tensor, distributed
from torch.nn.parameter import is_lazy

from nearone.engine.parameters import ParameterInfo, parameters_of
from nearone.engine.sharding import Sharding, ZeroFinder, shard_like
from nearone.kernels import layout
from nearone.kernels.program import Floats
from nearone.kernels.reductions import MAX, Reduction
from nearone.monitor.reduce import Terms, totals_by_position
from nearone.monitor.references import plain_name
from nearone.monitor.statistics import Statistics
from nearone.torch_internals import local

Buffers = dict[str, Tensor]
"""One parameter's, by name. Checkpoints store these names."""

_OUTSIDE_THE_STEP = ("origin", "first_w", "head_gradient_sum", "head_momentum_sum")
"""Buffers of the full level that no kernel touches."""
_WEIGHT_VALUED = ("anchor", "lowest", "highest", "origin")
"""Buffers that hold values of the weights. The others are sums, which start at 0."""
_STAGGERS = {name: place for place, name in enumerate(Statistics(True, True).buffers, start=1)}


@torch.inference_mode(False)  # or it could not be written to later
def _zeros(name: str, parameter: Tensor) -> Tensor:
    dtype = parameter.dtype
    if name not in _WEIGHT_VALUED:
        dtype = torch.promote_types(dtype, torch.float32)
    if name in _STAGGERS:
        return layout.staggered_zeros_like(parameter, dtype, _STAGGERS[name])
    return torch.zeros_like(parameter, dtype=dtype)


class ParameterBuffers:
    """A parameter gets its buffers at its first step, so frozen layers take no memory."""

    def __init__(
        self, statistics: Statistics, model: torch.nn.Module | None, zero_finder: ZeroFinder
    ) -> None:
        self._full, self._zero_finder = statistics.full, zero_finder
        # A model may hold its optimizer, which a monitor must not keep alive.
        self._model = (lambda: None) if model is None else weakref.ref(model)
        self._in_step = statistics.buffers
        self._saved = tuple(name for name in self._in_step if name != "reference")
        self._saved += _OUTSIDE_THE_STEP * statistics.full
        self.infos: Sequence[ParameterInfo] = []
        self.sharding = Sharding([])
        self.unmoved: set[int] = set()
        """The positions that have had no step with a rate above 0, and so have no `first_w`."""
        self.by_position: dict[int, Buffers] = {}
        self.reference: Mapping[int, Tensor] = {}

    def whole_model(self, own: Iterable[ParameterInfo]) -> list[ParameterInfo]:
        """Under ZeRO the optimizer's own parameters are only some of those being trained."""
        zero = self._zero_finder.zero
        return list(parameters_of(zero.param_groups) if zero else own)

    def follow(self, infos: Sequence[ParameterInfo]) -> dict[int, int]:
        """Take a new list of all the parameters. Returns where each old position went."""
        places = {id(info.parameter): info.position for info in infos}
        moves = {old.position: places.get(id(old.parameter), old.position) for old in self.infos}
        moved = {moves[position]: buffers for position, buffers in self.by_position.items()}
        for position, buffers in self.by_position.items():
            new = moves[position]
            stays = new < len(infos) and infos[new].parameter.shape == buffers["anchor"].shape
            if not (stays and moved[new] is buffers):
                raise _removed_or_resized(self.infos[position])
        self.reference = {moves[position]: x for position, x in self.reference.items()}
        self.unmoved = {moves[position] for position in self.unmoved}
        named = () if (model := self._model()) is None else model.named_parameters()
        names = {id(old.parameter): old.name for old in self.infos if model is None}
        names |= {id(parameter): plain_name(name) for name, parameter in named}
        self.infos = [x._replace(name=names.get(id(x.parameter), x.name)) for x in infos]
        self.by_position = moved
        self.sharding = Sharding([info.parameter for info in infos], self._zero_finder.zero)
        return moves

    def for_step(self, position: int) -> list[Tensor]:
        """This process's part of the buffers that a step uses, laid out like the parameter."""
        parameter = self.infos[position].parameter.detach()
        buffers = self.by_position.get(position)
        if buffers is None:
            buffers = {name: _zeros(name, parameter) for name in self._saved}
            for name in buffers.keys() & _WEIGHT_VALUED:
                buffers[name].copy_(parameter)
            self.by_position[position] = buffers
            if self._full:
                self.unmoved.add(position)
        elif buffers["anchor"].shape != parameter.shape:
            raise _removed_or_resized(self.infos[position])
        elif not _fits(buffers["anchor"], parameter):
            buffers |= {name: _zeros(name, parameter).copy_(old) for name, old in buffers.items()}
        if "reference" in self._in_step and "reference" not in buffers:
            given = self.reference.get(position, parameter)
            buffers["reference"] = _zeros("reference", parameter).copy_(given)
        return [local(buffers[name]) for name in self._in_step]

    def keep_first_w(self, position: int) -> None:
        buffers = self.by_position[position]
        buffers["first_w"].copy_(buffers["w"])
        self.unmoved.remove(position)

    def move_anchor(self) -> None:
        for position, buffers in self.by_position.items():
            buffers["anchor"].copy_(self.infos[position].parameter.detach())

    def slices(self, position: int, reference: Tensor | None = None) -> Iterator[SimpleNamespace]:
        """Of a parameter's buffers, with its `weights` and a `reference`, by default the same."""
        buffers = self.by_position[position]
        weights = self.infos[position].parameter.detach().to(buffers["anchor"].device)
        given = weights if reference is None else reference.to(weights.device)
        named = {**buffers, "weights": weights, "reference": given}
        vectors = [layout.real_view(local(x)) for x in named.values()]
        # The monitor's terms hold many more temporaries at once than a step does.
        for _, part in layout.slices(vectors, layout.slice_limit(weights) // 8):
            if part[0].numel():
                yield SimpleNamespace(**dict(zip(named, part, strict=True)))

    def reduce(
        self,
        terms: Terms,
        reductions: Mapping[str, Reduction],
        reference: Mapping[int, Tensor] | None = None,
    ) -> dict[str, Floats]:
        """For each total, an array by position. `terms` gives a slice's terms in the same order."""
        kinds = list(reductions.values())
        parts = (
            (position, part)
            for position in self.by_position
            for part in self.slices(position, reference[position] if reference else None)
        )
        table = totals_by_position(parts, terms, kinds, len(self.infos))
        return dict(zip(reductions, self.sharding.combine(table, kinds), strict=True))

    def trainable_names(self, stepped: Container[int]) -> dict[int, str]:
        """By position, for the parameters that have been stepped or that require a gradient."""
        return {
            position: name
            for parameter, position, _, name in self.infos
            if position in stepped or (parameter.requires_grad and not is_lazy(parameter))
        }

    def stepped_and_unmoved(self) -> tuple[list[int], list[int]]:
        """The positions that have buffers on any process, and those that are `unmoved`."""
        marks = np.zeros((2, len(self.infos)))
        marks[0, list(self.by_position)] = marks[1, list(self.unmoved)] = 1
        stepped, unmoved = self.sharding.combine(marks, [MAX, MAX])
        return stepped.nonzero()[0].tolist(), unmoved.nonzero()[0].tolist()

    def state_dict(self, stepped: Container[int]) -> dict[str, Tensor]:
        """The same keys at every step, as torch.distributed.checkpoint needs."""
        saved, zero = {}, self._zero_finder.zero
        for position in self.trainable_names(stepped):
            parameter, own = self.infos[position].parameter, self.by_position.get(position)
            for name in self._saved:
                buffer = own[name].clone() if own else _zeros(name, parameter.detach())
                if zero:  # the other processes add zeros
                    distributed.all_reduce(buffer, group=zero.process_group)
                saved[f"{position}/{name}"] = buffer
        return saved

    def unflatten(self, saved: Mapping[str, Tensor], positions: list[int]) -> dict[int, Buffers]:
        """What `state_dict` gave, by position."""
        return {at: {name: saved[f"{at}/{name}"] for name in self._saved} for at in positions}

    def load(
        self, saved: Mapping[int, Buffers], unmoved: list[int], own: Iterable[ParameterInfo]
    ) -> None:
        """Take copies of a checkpoint's buffers, or raise and change nothing."""
        for position, buffers in saved.items():
            for shape in {buffer.shape for buffer in buffers.values()}:
                if position >= len(self.infos) or self.infos[position].parameter.shape != shape:
                    raise ValueError(
                        f"The monitor's checkpoint has a tensor of shape {tuple(shape)} at "
                        f"position {position}, and this optimizer has not. Use a checkpoint of "
                        "this model."
                    )
        owned, loaded = {id(info.parameter) for info in own}, {}
        for position, buffers in saved.items():
            if id(self.infos[position].parameter) in owned:
                parameter = self.infos[position].parameter.detach()
                loaded[position] = {
                    name: _zeros(name, parameter).copy_(shard_like(buffer, parameter))
                    for name, buffer in buffers.items()
                }
        self.by_position, self.unmoved = loaded, set(unmoved).intersection(loaded)


def _fits(anchor: Tensor, parameter: Tensor) -> bool:
    same = (anchor.dtype, anchor.device) == (parameter.dtype, parameter.device)
    return same and local(anchor).stride() == layout.dense_strides(local(parameter))


def _removed_or_resized(info: ParameterInfo) -> ValueError:
    return ValueError(
        f"{info.name} was removed or resized, so the measures have no meaning from here on. "
        "Close the monitor first, and start a new one after."
    )
