"""Make sure, at each step, that the addresses which the fused kernels hold are still right."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nearone.kernels.cpu.watch import Watch, items_of
from nearone.kernels.layout import extents, relaid
from nearone.kernels.program import Task
from nearone.optim import shards
from nearone.optim.groups import Group
from nearone.optim.programs import WEIGHTS
from nearone.optim.state import State

Gradients = list[Tensor | None]
States = defaultdict[Tensor, State]

_GRADIENT, _PARAMETERS = attrgetter("grad"), itemgetter("params")


class Guard:
    """Watches which parameters there are, and the fused tasks' weights, state and gradients."""

    def __init__(
        self,
        groups: Sequence[Group],
        state: States,
        parameters: list[Tensor],
        gradients: Gradients,
        fused: Sequence[Task],
    ) -> None:
        """A gradient that is not its parameter's own is a `relaid` copy, made anew at each look."""
        self._parameters, self._count = parameters, len(fused)
        self._copies = [
            (task.position, g.shape, g.stride())
            for task in fused
            if (g := gradients[task.position]) is not shards.local(parameters[task.position].grad)
            and g is not None
        ]
        self._is_direct = (
            isinstance(state, dict)
            and all(type(group["params"]) is list for group in groups)
            and all(isinstance(state.get(parameter, {}), dict) for parameter in parameters)
            and not any(map(shards.is_distributed, parameters))
        )
        items = list(items_of(self._roots(groups, state, gradients)))
        places = {id(item): place for place, item in enumerate(items)}

        known = {*map(id, parameters), *map(id, state)}
        members = {p: x for p, x in enumerate(items) if p >= len(gradients) and id(x) in known}
        weights = [task.vectors[WEIGHTS] for task in fused]
        # The weights stand in for a missing gradient, so that its return needs no new plan.
        passing = [
            (task.position, own.detach() if (g := gradients[task.position]) is None else g)
            for task, own in zip(fused, weights, strict=True)
        ]
        addressed = {id(x) for t in fused for x in (*t.vectors.values(), *t.counters.values())}
        addressed.difference_update(map(id, weights))
        # A tensor of the state is watched under every key that it has.
        lasting = [places[id(x)] for x in weights]
        lasting += [place for place, item in enumerate(items) if id(item) in addressed]
        self._weights_bytes = np.array([x.nbytes for x in weights], np.int64)
        self._watch = Watch(items, members, passing, lasting)
        self.gradient_addresses = self._watch.addresses[: len(fused)]
        """For each fused task at the last look, with 0 for no gradient."""
        self.gradient_addresses[[gradients[task.position] is None for task in fused]] = 0

    def look(self, groups: Sequence[Group], state: States) -> tuple[Gradients, int]:
        """The parameters' gradients, and what the `Watch` finds."""
        gradient_of = _GRADIENT if self._is_direct else shards.local_gradient
        gradients = list(map(gradient_of, self._parameters))
        for position, shape, strides in self._copies:
            gradients[position] = relaid(gradients[position], shape, strides)
        return gradients, self._watch.look(self._roots(groups, state, gradients))

    def follow_weights(self, move: Callable[[NDArray[np.int64]], bool]) -> bool:
        """Pass the weights' new addresses to `move`. False if more has moved, or if it refuses."""
        watch, end = self._watch, 2 * self._count
        if (watch.addresses[end:] != watch.settled[end:]).any():
            return False
        if not move(watch.addresses[self._count : end]):
            return False
        watch.settled[:] = watch.addresses
        return True

    def shares_memory(self, tensors: Iterable[Tensor]) -> bool:
        """Whether one of these meets a fused task's weights."""
        starts = self._watch.addresses[self._count : 2 * self._count]
        ends = starts + self._weights_bytes
        return any(((starts < end) & (start < ends)).any() for start, end in extents(tensors))

    def _roots(self, groups: Sequence[Group], state: States, gradients: Gradients) -> list[Any]:
        """The gradients come first, so that a position is a place among the items."""
        if self._is_direct:
            return [gradients, *map(_PARAMETERS, groups), state]
        kept = [x for own in state.values() if isinstance(own, Mapping) for x in own.values()]
        parts = list(map(shards.local, self._parameters + kept))
        return [gradients, *map(list, map(_PARAMETERS, groups)), list(state), parts, {}]
