"""Hold back Ctrl-C until a step of several parts is whole."""

import _signal  # type: ignore[import-not-found]  # `signal` adds 25 µs of enum look-ups a step
import threading
from typing import Any


class Deferred:
    """Without this, a checkpoint that is saved on the way out could hold half a step."""

    def __enter__(self) -> None:
        self._caught: tuple[Any, ...] = ()
        self._handler = _signal.getsignal(_signal.SIGINT)
        # Python raises KeyboardInterrupt only in the main thread, from a handler of its own.
        self._holds = (
            callable(self._handler) and threading.get_ident() == threading.main_thread().ident
        )
        if self._holds:
            _signal.signal(_signal.SIGINT, self._catch)

    def _catch(self, *arguments: Any) -> None:
        self._caught = arguments

    def __exit__(self, *_: object) -> None:
        if self._holds:
            _signal.signal(_signal.SIGINT, self._handler)
        if self._caught:
            self._handler(*self._caught)
