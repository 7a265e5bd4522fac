"""The one background thread, which sleeps until requests finish and then calls back."""

import itertools
import os
import sys
import threading
from collections.abc import Callable

from muster import _native

# How long an exit waits for a callback. One that takes longer is waiting for a rank that may never call.
_EXIT_TIMEOUT = 5.0


class Watcher:
    """Moves requests along while nobody waits for them. Its thread starts with the first."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._native = _native.Watcher()
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._tickets = itertools.count()
        self._unstarted = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="muster-watcher", daemon=True)

    def watch(self, request: _native.Request, callback: Callable[[], object]) -> int:
        """Calls back once the request has finished, well or not. Returns a ticket for `forget`."""
        ticket = next(self._tickets)
        self._callbacks[ticket] = callback
        self._native.add(ticket, request)
        self.start()
        return ticket

    def start(self) -> None:
        """Starts the thread if it has not started. That cannot be done once the interpreter has begun to exit."""
        if self._unstarted.acquire(blocking=False):
            self._thread.start()

    def forget(self, ticket: int) -> None:
        if self._callbacks.pop(ticket, None) is not None:
            self._native.remove(ticket)

    def is_calling(self) -> bool:
        """Whether the caller is a callback, during which no other can run."""
        return threading.current_thread() is self._thread

    def stop(self) -> None:
        """Ends the thread, which must not be inside another library when the interpreter goes."""
        self._native.stop()
        if self._thread.is_alive():
            self._thread.join(_EXIT_TIMEOUT)

    def _run(self) -> None:
        while tickets := self._native.finished():
            for ticket in tickets:
                self._call(ticket)

    def _call(self, ticket: int) -> None:
        try:
            if callback := self._callbacks.pop(ticket, None):
                callback()
        except Exception:  # The other requests still need this thread.
            sys.excepthook(*sys.exc_info())


watcher = Watcher()
