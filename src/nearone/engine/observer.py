"""A monitor, as the step sees it."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from nearone.engine.groups import GroupTable
from nearone.engine.parameters import ParameterInfo
from nearone.engine.stages import Statistics
from nearone.kernels.program import Ints

Results = list[tuple[Ints, Any]]
"""For each batch, the positions of its parameters and a row of results for each. The rows are a
tensor if they are on a GPU, and the next step overwrites them."""


class Norm(NamedTuple):
    """The gradient's norm before clipping."""

    total: float | Tensor
    """A tensor if it has stayed on a GPU. If that is not finite, the kernels skipped the step."""
    squares: Results
    """Each parameter's sum of squares."""


class Observer(Protocol):
    """It is called with the engine's lock held and signals deferred."""

    @property
    def statistics(self) -> Statistics: ...

    def planning(self, parameters: Sequence[ParameterInfo], groups: GroupTable) -> None:
        """The parameters, their state or the groups' options may have changed. It may raise."""

    def buffers(self, info: ParameterInfo) -> Sequence[Tensor]:
        """The `statistics.buffers` of a parameter, laid out like it."""

    def stepped(self, results: Results, norm: Norm | None) -> None: ...

    def skipped(self, gradients: Sequence[Tensor | None]) -> None:
        """The gradient's norm was not finite, and nothing has changed."""

    def optimizer_saved(self) -> None:
        """Someone has taken the optimizer's `state_dict`, and may go back to it."""

    def optimizer_loaded(self) -> None: ...
