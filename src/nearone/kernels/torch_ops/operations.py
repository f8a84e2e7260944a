"""Each traced operation on tensors. Python numbers stay numbers, as that is many times faster."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from nearone.torch_internals import foreach


def call(method: str, tensors: Any, *operands: Any, **keywords: Any) -> Any:
    """A method of one tensor, or of each in a list."""
    if type(tensors) is not list:
        return getattr(tensors, method)(*operands, **keywords)
    if multi_tensor := len(tensors) > 1 and foreach(method):
        results = multi_tensor(tensors, *operands, **keywords)
    else:
        columns = (x if isinstance(x, list) else [x] * len(tensors) for x in operands)
        rows = zip(tensors, *columns, strict=True)
        results = [getattr(first, method)(*rest, **keywords) for first, *rest in rows]
    return tensors if method.endswith("_") else list(results)


_NUMBERS = frozenset({float, int})


def _either(on_tensors: Callable[..., Any], on_numbers: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*operands: Any) -> Any:
        if not _NUMBERS.issuperset(map(type, operands)):
            return on_tensors(*operands)
        try:
            return on_numbers(*operands)
        except (ArithmeticError, ValueError):  # where IEEE arithmetic gives inf or NaN
            return on_tensors(*(torch.tensor(x, dtype=torch.float64) for x in operands)).item()

    return apply


def _extreme(clamp: Callable[..., Tensor], beats: Callable[..., bool]) -> Callable[..., Any]:
    return _either(
        lambda a, b: clamp(a, b) if isinstance(a, Tensor) else clamp(b, a),
        lambda a, b: a if beats(a, b) or math.isnan(a) else b,
    )


def _where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """For scalars, which are float64."""
    if not isinstance(condition, Tensor):
        return chosen if condition else otherwise
    if not isinstance(chosen, Tensor):
        chosen = condition.new_full((), chosen, dtype=torch.float64)
    return torch.where(condition, chosen, otherwise)


def _straight_through(rounded: Tensor, exact: Tensor) -> Tensor:
    return exact + (rounded - exact).detach() if exact.requires_grad else rounded


OPERATIONS: Mapping[str, Callable[..., Any]] = {
    "add": operator.add,
    "multiply": operator.mul,
    "multiply_add": lambda a, b, c: a * b + c,
    "divide": _either(operator.truediv, operator.truediv),
    "negate": operator.neg,
    "abs": abs,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "shift": operator.rshift,
    "less": operator.lt,
    "equal": operator.eq,
    "where": _where,
    "maximum": _extreme(torch.clamp_min, operator.gt),
    "minimum": _extreme(torch.clamp_max, operator.lt),
    "capped": lambda x: x.clamp_max(torch.finfo(x.dtype).max),
    "sqrt": _either(torch.sqrt, math.sqrt),
    "power": _either(torch.pow, math.pow),
    "floor": _either(torch.floor, lambda x: float(math.floor(x))),
    "expm1": _either(torch.expm1, math.expm1),
    "log1p": _either(torch.log1p, math.log1p),
    "integer": _either(lambda x: x.to(torch.int32), int),
    "to_bits": lambda x: x.detach().float().view(torch.int32),
    "straight_through": _straight_through,
}
