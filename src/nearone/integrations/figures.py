"""The monitor's figures under the names that loggers show."""

from collections.abc import Mapping

PREFIX = "nearone"
_AXES = ("step", "time")


def for_logger(figures: Mapping[str, float], prefix: str = PREFIX) -> dict[str, float]:
    """In a section of their own, and without the axes, which a logger keeps itself."""
    return {f"{prefix}/{name}": value for name, value in figures.items() if name not in _AXES}
