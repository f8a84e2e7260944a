"""Who owns a record's thread and files, and when it lets go of them.

The process that takes a monitor's first step opens the record and owns it. Its training thread
does all that needs torch. One more thread writes what is waiting once a second, so that a pause or
a kill loses little; it uses NumPy alone, and never a GPU or a collective.

The owner closes the monitor once, at the first of these, and joins that thread:

* `close`, or the end of the `with` block, by an exception too;
* the optimizer is collected;
* the interpreter exits, or a `multiprocessing` worker returns.

A forked child owns nothing that it inherits: it never writes or closes its parent's record (see
`recorder.py`). Signal handlers wait until a step and its sums are whole (`engine/signals.py`).
"""

import threading
from collections.abc import Callable
from multiprocessing.util import Finalize

from nearone.engine.engine import Engine

FLUSH_SECONDS = 1.0


class RecordThread(threading.Thread):
    """Calls `write` with the engine's lock held, until `stop`. It makes sure of a `close`."""

    def __init__(
        self,
        optimizer: object,
        engine: Engine,
        write: Callable[[], None],
        close: Callable[[], None],
    ) -> None:
        super().__init__(name="nearone record", daemon=True)
        self._engine, self._write, self._close = engine, write, close
        self._stopped = threading.Event()
        # Unlike atexit, this runs in multiprocessing's workers, and never in a forked child.
        self._finalizer = Finalize(optimizer, self._finish, exitpriority=0)
        self.start()

    def run(self) -> None:
        while not self._stopped.wait(FLUSH_SECONDS):
            # A thread that holds the lock may be waiting for this one to end.
            if self._engine.lock.acquire(timeout=FLUSH_SECONDS):
                try:
                    self._write()
                finally:
                    self._engine.lock.release()

    def _finish(self) -> None:
        if isinstance(threading.current_thread(), RecordThread):
            # The collector can run here, in the middle of a write. The monitor then waits for exit.
            self._finalizer = Finalize(None, self._finish, exitpriority=0)
        else:
            self._close()

    def stop(self) -> None:
        self._finalizer.cancel()
        if self.is_alive():  # not in a forked child
            self._stopped.set()
            self.join()
