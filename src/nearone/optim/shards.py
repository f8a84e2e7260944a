"""Parameters that are spread over several processes."""

from typing import Any

from torch import Tensor


def is_distributed(tensor: Tensor) -> bool:
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Any:
    """This process's part of a DTensor; anything else as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def local_gradient(parameter: Any) -> Tensor | None:
    """The gradient of this process's part of the parameter."""
    gradient = parameter.grad
    if is_distributed(gradient) and gradient.placements != parameter.placements:
        # Tensor parallelism leaves partial sums.
        gradient = gradient.redistribute(placements=parameter.placements)
        return gradient.to_local().clone()  # type: ignore[no-any-return]
    return local(gradient)  # type: ignore[no-any-return]
