"""Hold back signal handlers, Ctrl-C's among them, until a step of several parts is whole."""

import _signal  # type: ignore[import-not-found]  # `signal` adds 25 µs of enum look-ups a step
import threading
from contextlib import ExitStack
from typing import Any, ClassVar

_SIGNALS = sorted(_signal.valid_signals())


class DeferredSignals:
    """A handler may raise or save a checkpoint, and either could otherwise meet half a step."""

    _is_holding = False
    """Whether the main thread is inside one of these."""
    _seen: ClassVar[tuple[list[Any], dict[int, Any]]] = [], {}
    """Every signal's handler at the last look, and those that are Python's, by signal."""

    def __enter__(self) -> None:
        self._handlers: dict[int, Any] = {}
        # Python runs handlers only in the main thread.
        if DeferredSignals._is_holding or threading.get_ident() != threading.main_thread().ident:
            return
        self._caught: list[tuple[int, Any]] = []
        handlers = list(map(_signal.getsignal, _SIGNALS))
        if handlers != DeferredSignals._seen[0]:
            pairs = zip(_SIGNALS, handlers, strict=True)
            DeferredSignals._seen = handlers, {n: x for n, x in pairs if callable(x)}
        self._handlers = DeferredSignals._seen[1]
        for number in self._handlers:
            _signal.signal(number, self._catch)
        DeferredSignals._is_holding = bool(self._handlers)

    def _catch(self, number: int, frame: Any) -> None:
        """It passes a signal on while not holding, in case a handler's error leaves it in place."""
        if DeferredSignals._is_holding:
            self._caught.append((number, frame))
        else:
            self._handlers[number](number, frame)

    def __exit__(self, *_: object) -> None:
        if not self._handlers:
            return
        DeferredSignals._is_holding = False
        for number, handler in self._handlers.items():
            _signal.signal(number, handler)
        if self._caught:
            with ExitStack() as calls:  # each is called, even if an earlier one raises
                for number, frame in reversed(self._caught):
                    calls.callback(self._handlers[number], number, frame)
