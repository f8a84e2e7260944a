"""The value of a bound, term by term."""

import math
from collections.abc import Iterator, Mapping


class Terms(Mapping[str, float]):
    """An immutable mapping of term name to value. The bound is their sum.

    >>> terms = Terms({"C1": 1.0, "C2": 2.5})
    >>> terms.total, terms.dominant
    (3.5, 'C2')
    """

    __slots__ = ("_values",)

    def __init__(self, values: Mapping[str, float]) -> None:
        if not values:
            raise ValueError("A bound needs at least one term.")
        # NaN comes from 0·∞ or 0/0, as with v* = 0, where the derivation bounds nothing.
        self._values = {
            name: math.inf if math.isnan(value) else float(value) for name, value in values.items()
        }

    def __getitem__(self, name: str) -> float:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"Terms({self._values})"

    @property
    def total(self) -> float:
        """The bound."""
        return sum(self._values.values())

    @property
    def dominant(self) -> str:
        """The name of the largest term; the first, if several tie."""
        return max(self._values, key=self.__getitem__)
