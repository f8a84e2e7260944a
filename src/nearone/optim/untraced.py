"""Keep `torch.compile` out of a method, at next to no cost when nothing is being compiled."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._compile import _disable_dynamo
from torch.compiler import is_compiling

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def untraced(method: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    disabled = _disable_dynamo(method)

    @wraps(method)
    def call(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        # The first holds while Dynamo traces this frame, the second if it has passed it over.
        is_watched = is_compiling() or get_eval_frame_callback() is not None
        return (disabled if is_watched else method)(*arguments, **keywords)

    return call
