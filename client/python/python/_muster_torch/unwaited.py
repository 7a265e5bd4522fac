"""A group's asynchronous collectives, whose results and mismatches count even if nobody waits for them."""

import functools

import muster
from muster import _native
from muster._leaving import unreported
from muster._watcher import watcher


class Unwaited:
    def __init__(self) -> None:
        self.requests: set[_native.Request] = set()
        self.is_reported = False

    def add(self, request: _native.Request) -> None:
        self.requests.add(request)
        watcher.watch(request, functools.partial(self.finish, request))

    def finish(self, request: _native.Request) -> None:
        """Waits for a request on nobody's behalf, which also lets go of its tensors."""
        try:
            request.wait()
        except muster.Mismatch as mismatch:
            unreported.setdefault(self, f"ranks disagreed about a call that nobody waited for: {mismatch}")
            # Asked afterwards, since another thread may be telling the program just now.
            if self.is_reported:
                unreported.pop(self, None)
        except muster.Error:
            pass
        self.requests.discard(request)

    def mark_reported(self, failure: muster.Error) -> None:
        """Notes that the program is being given this failure."""
        if isinstance(failure, muster.Mismatch):
            self.is_reported = True
            unreported.pop(self, None)
