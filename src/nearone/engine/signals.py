"""Hold back signal handlers, Ctrl-C's among them, until a step of several parts is whole."""

import _signal  # type: ignore[import-not-found]  # `signal` adds 25 µs of enum look-ups a step
import ctypes
import os
import threading
from contextlib import ExitStack
from typing import Any, ClassVar

_SIGNALS = sorted(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_NativeHandler = ctypes.c_char * 256  # more than any system's struct sigaction


class DeferredSignals:
    """A handler may raise or save a checkpoint, and either could otherwise meet half a step."""

    _holder: ClassVar["DeferredSignals | None"] = None
    """The one that the main thread is inside."""
    _seen: ClassVar[tuple[list[Any], dict[int, tuple[Any, Any]]]] = [], {}
    """Every signal's handler at the last look; and by signal those that are Python's, each with
    room for its native handler."""

    def __enter__(self) -> None:
        self._handlers: dict[int, tuple[Any, Any]] = {}
        # Python runs handlers only in the main thread.
        if DeferredSignals._holder or threading.get_ident() != threading.main_thread().ident:
            return
        self._caught: list[tuple[int, Any]] = []
        handlers = list(map(_signal.getsignal, _SIGNALS))
        if handlers != DeferredSignals._seen[0]:
            pairs = zip(_SIGNALS, handlers, strict=True)
            own = {number: (x, _NativeHandler()) for number, x in pairs if callable(x)}
            DeferredSignals._seen = handlers, own
        self._handlers = DeferredSignals._seen[1]
        for number, (_, native) in self._handlers.items():
            # Setting Python's handler discards one that a library, such as faulthandler, put first.
            _sigaction(number, None, native)
            _signal.signal(number, self._catch)
        DeferredSignals._holder = self if self._handlers else None

    def _catch(self, number: int, frame: Any) -> None:
        """It passes a signal on while not holding, in case a handler's error leaves it in place."""
        if DeferredSignals._holder is self:
            self._caught.append((number, frame))
        else:
            self._handlers[number][0](number, frame)

    def __exit__(self, *_: object) -> None:
        if not self._handlers:
            return
        DeferredSignals._holder = None
        for number, (handler, native) in self._handlers.items():
            _signal.signal(number, handler)
            _sigaction(number, native, None)
        if self._caught:
            with ExitStack() as calls:  # each is called, even if an earlier one raises
                for number, frame in reversed(self._caught):
                    calls.callback(self._handlers[number][0], number, frame)


def _release_in_child() -> None:
    """Another thread may fork during the main thread's step, which never ends in the child."""
    if holder := DeferredSignals._holder:
        holder._caught.clear()
        holder.__exit__()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_release_in_child)
