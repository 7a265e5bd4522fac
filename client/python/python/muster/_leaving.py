"""Leaving every job in good order when the interpreter exits."""

import atexit
import contextlib
import os
import sys
import time
import weakref

from muster import _native
from muster._errors import Error
from muster._watcher import watcher

# Seconds between looks for Ctrl-C, and before a wait says what it is for.
_CHECK_INTERVAL, _QUIET_WAIT = 0.1, 10

_groups: weakref.WeakSet[_native.Group] = weakref.WeakSet()
# Mismatches that only a background thread has seen. Those that are still here at exit make the process fail.
unreported: dict[object, str] = {}
os.register_at_fork(after_in_child=unreported.clear)


def leave_at_exit(group: _native.Group) -> _native.Group:
    """Returns the group, whose job will be left at exit unless it is closed or dropped sooner."""
    _groups.add(group)
    return group


def _finish_queues(groups: list[_native.Group]) -> None:
    """Serves the ranks that have yet to join this one's queued collectives, until those reach their deadlines."""
    # Ranks that wait for anything else from this one must not wait as long.
    for group in groups:
        with contextlib.suppress(Error):
            group.release_after_queue()
    start, has_told = time.monotonic(), False
    has_crashed = hasattr(sys, "last_value")
    with contextlib.suppress(KeyboardInterrupt):
        while not all(group.drain(_CHECK_INTERVAL) for group in groups) and not has_crashed:
            if not has_told and time.monotonic() - start > _QUIET_WAIT:
                has_told, what = True, "asynchronous collectives that other ranks have yet to call"
                print(f"muster: this rank's exit is waiting for {what}; `muster status` lists them", file=sys.stderr)
    for group in groups:
        if not group.drain(0):
            with contextlib.suppress(Error):
                group.abort()
            group.drain(_QUIET_WAIT)


def _leave() -> None:
    # Leaving by one group leaves by all, so every queue has its turn first.
    if not all(group.drain(0) for group in list(_groups)):
        _finish_queues(list(_groups))
    watcher.stop()
    for mismatch in list(unreported.values()):
        _native.fail_at_exit(mismatch)
    for group in list(_groups):
        # It fails only if the daemon has gone, and then there is nobody to tell.
        with contextlib.suppress(Error):
            group.leave()


class _AfterExitHandlers:
    """Leaves after the last `atexit` handler, since even one that was registered earlier may use a group.

    The interpreter drops all handlers once it has called them all, and before it stops other threads.
    """

    _is_exiting = False

    def __call__(self) -> None:
        self._is_exiting = True

    def __del__(self) -> None:
        if self._is_exiting:
            _leave()


atexit.register(_AfterExitHandlers())
