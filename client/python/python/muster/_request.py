"""Operations that have been posted and may not have finished."""

import contextlib
from collections.abc import Generator
from typing import Any, Generic, NamedTuple, TypeVar, cast

from muster import _native
from muster._delta import Increments
from muster._watcher import watcher

T = TypeVar("T")


class Received(NamedTuple):
    """The message that a receive took."""

    source: int
    tag: int
    count: int  # type: ignore[assignment]


class Request(Increments, Generic[T]):
    """A non-blocking call. Leave its buffers alone until `test`, `wait` or `await` has seen it finish.

    Dropping it neither cancels the operation nor frees its buffers early. A dropped collective's result
    is in place when the group's next barrier returns, and its failure is raised by the group's next call.
    With `delta=True`, the unmarked part of the input may be written, and the arrived part of the output read.
    """

    __slots__ = ("_native",)

    def __init__(self, native: _native.Request, delta: _native.Delta | None = None) -> None:
        self._native, self._delta = native, delta

    def test(self) -> bool:
        """Returns at once: whether the operation has finished. Raises if it has failed."""
        return self._native.test()

    def wait(self, timeout: float | None = None) -> T:
        """Waits until the operation has finished. Gives a `Received` for a receive, else None.

        After `timeout` seconds it raises the built-in TimeoutError. The operation then goes on, as
        it does after Ctrl-C, and can be waited for again.
        """
        message = self._native.wait(timeout)
        return cast(T, message and Received(*message))

    def __await__(self) -> Generator[Any, None, T]:
        """As `wait`, in asyncio. Cancelling ends the wait and not the operation."""
        import asyncio  # Slow to import, and loaded already by whoever awaits.

        # `wait` refuses at once to wait for the caller's own marks.
        marked, count = self._delta.progress() if self._delta else (0, 0)
        if marked >= count and not self.test():
            loop, finished = asyncio.get_running_loop(), asyncio.Event()

            def wake() -> None:
                with contextlib.suppress(RuntimeError):  # The loop has been closed.
                    loop.call_soon_threadsafe(finished.set)

            ticket = watcher.watch(self._native, wake)
            try:
                yield from finished.wait().__await__()
            finally:
                watcher.forget(ticket)
        return self.wait()
