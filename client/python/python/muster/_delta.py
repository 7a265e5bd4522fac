"""What a request can do if it was posted with `delta=True`, before its data existed."""

import contextlib
from collections.abc import Iterator
from typing import SupportsIndex

from muster import _native
from muster._errors import Error, invalid


class Increments:
    """The delta calls of a `Request`. Counts and slices are of elements in row-major order."""

    __slots__ = ("_delta",)

    _delta: _native.Delta | None

    @property
    def _marks(self) -> _native.Delta:
        if self._delta is None:
            raise invalid("request", "it was not posted with delta=True")
        return self._delta

    def ready(self, count: SupportsIndex) -> None:
        """Says that the first `count` elements of the input are final. It never waits."""
        self._marks.ready(count)

    def wait_for(self, count: SupportsIndex, timeout: float | None = None) -> int:
        """Waits for the first `count` elements of the output, and gives how many have arrived.

        After `timeout` seconds it raises the built-in TimeoutError, and the operation goes on.
        """
        return self._marks.wait_for(count, timeout)

    @property
    def increment(self) -> int:
        """The elements in one step of the loops and brackets. The cost model chooses it, unless it is assigned."""
        return self._marks.increment()

    @increment.setter
    def increment(self, count: SupportsIndex) -> None:
        self._marks.set_increment(count)

    def produce(self) -> Iterator[slice]:
        """Gives each unmarked increment of the input, and marks it when the loop comes back for more.

        for part in request.produce():
            x[part] = compute(part)
        """
        start, count = self._marks.progress()
        while start < count:
            stop = min(start + self.increment, count)
            yield slice(start, stop)
            self.ready(stop)
            start = stop

    def consume(self) -> Iterator[slice]:
        """Gives each increment of the output once it has arrived."""
        start = 0
        while (stop := self._marks.next_increment(start)) > start:
            yield slice(start, stop)
            start = stop

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Brackets code that writes the input, an array from `Group.empty`, from front to back.

        Page protection finds its progress. Leaving the block marks the rest, and raises if a part
        was written after it had been sent. An exception in the block cancels the request.
        """
        self._marks.begin_writing()
        try:
            yield
        except BaseException:
            self.cancel()
            raise
        self._marks.end_writing()

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Brackets code that reads the output, an array from `Group.empty`. A read waits for its data.

        If the operation fails, the block runs on over junk, and leaving it raises the failure.
        Ctrl-C in a read that waits aborts the group.
        """
        self._marks.begin_reading()
        try:
            yield
        except BaseException as error:
            # Junk may have caused an ordinary exception, but Ctrl-C is itself the cause of the failure.
            with contextlib.nullcontext() if isinstance(error, Exception) else contextlib.suppress(Error):
                self._marks.end_reading()
            raise
        self._marks.end_reading()

    def cancel(self) -> None:
        """Gives up producing. If some input is unmarked this aborts the group, as dropping the request does."""
        self._marks.cancel()
