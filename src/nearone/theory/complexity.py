"""How many steps a theorem needs to promise a precision."""

import math
from collections.abc import Callable
from typing import NamedTuple

from nearone.theory.inputs import Constants, Measure, Settings, checked_number
from nearone.theory.paper import evaluate, first_step

_HORIZON = 10**300


class StepsNeeded(NamedTuple):
    """The steps at which a bound is within a precision."""

    steps: int | None
    """The least such k or K, or None if there is none."""
    floor: float
    """The lowest value that the bound takes or approaches."""
    last: int | None = None
    """The last such step, if the bound rises past the precision again."""


def steps_needed(
    name: str,
    constants: Constants,
    settings: Settings,
    precision: float,
    measure: Measure = "momentum",
    *,
    printed: bool = False,
) -> StepsNeeded:
    """The least `steps` at which `theorem(...).total <= precision`.

    Not every bound keeps falling. Theorem 3.1 dips and rises again when β2 > β1, and the printed
    gradient bound of 3.2 grows without limit when b1 > 2. None has a second dip, so the search
    finds the lowest point and bisects on either side of it.
    """
    precision = checked_number("precision", precision, positive=True)

    def bound(k: float) -> float:
        return evaluate(name, constants, settings, k, measure, printed=printed).total

    def within(k: int) -> bool:
        return bound(k) <= precision

    first, limit = first_step(name), bound(math.inf)
    lowest = _lowest_point(bound, first)
    floor = min(bound(lowest), limit)
    if within(first):
        steps = first
    # Rounding makes a falling bound meet its limit, which in fact it only approaches.
    elif precision < floor or precision == limit == floor:
        return StepsNeeded(None, floor)
    elif within(lowest):
        steps = _edge(within, lowest, first)
    else:
        raise ValueError(
            f"Theorem {name} takes over {_HORIZON:.0e} steps to reach {precision:g}; "
            "ask for a coarser precision, or choose powers with a faster rate."
        )
    return StepsNeeded(steps, floor, None if within(_HORIZON) else _edge(within, steps, _HORIZON))


def _lowest_point(bound: Callable[[int], float], first: int) -> int:
    """Where a function that falls, and then perhaps rises, is lowest."""
    # A geometric grid comes first, since rounding makes the far tail flat.
    grid = [first]
    while grid[-1] < _HORIZON:
        grid.append(min(4 * grid[-1] + 1, _HORIZON))
    best = min(range(len(grid)), key=lambda i: bound(grid[i]))
    low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]
    while high - low > max(2, high >> 53):  # A float cannot tell closer steps apart.
        third = (high - low) // 3
        if bound(low + third) <= bound(high - third):
            high -= third
        else:
            low += third
    return min(low, (low + high) // 2, high, grid[best], key=bound)


def _edge(within: Callable[[int], bool], inside: int, outside: int) -> int:
    """The step nearest to `outside` that is still within the precision."""
    while abs(outside - inside) > 1:
        middle = (inside + outside) // 2
        if within(middle):
            inside = middle
        else:
            outside = middle
    return inside
