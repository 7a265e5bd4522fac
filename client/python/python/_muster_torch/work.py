"""What a call gives back to torch."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Self

import muster
import torch
import torch.distributed as dist
from muster import _errors, _native
from muster._watcher import watcher
from torch._C._distributed_c10d import WorkResult
from torch.futures import Future

from _muster_torch.untraced import untraced
from _muster_torch.unwaited import Unwaited

Tensors = list[torch.Tensor]

# Guards the making and the taking of each work's promise.
_lock = threading.Lock()
NO_TIMEOUT = timedelta(0)
_SUCCEEDED: Future[int] = Future()
_SUCCEEDED.set_result(WorkResult.SUCCESS.value)


def seconds(timeout: timedelta | None) -> float | None:
    """To torch, zero or less means that no timeout is given."""
    return timeout.total_seconds() if timeout and timeout > NO_TIMEOUT else None


@untraced
class Work(dist.Work):
    """Some requests, which are none after a synchronous call, and the tensors that they write."""

    _future: Future[Tensors] | None = None
    # What completes `_future`, until some thread takes it to do so.
    _promise: Future[Tensors] | None = None
    _after_wait: Callable[[], None] | None = None

    def __init__(self, unwaited: Unwaited, outputs: Tensors, requests: Sequence[_native.Request] = ()) -> None:
        dist.Work.__init__(self)
        self._unwaited = unwaited
        self._outputs = outputs
        self.requests = requests

    def twin(self, after_wait: Callable[[], None]) -> Self:
        """Another work for the same requests."""
        twin = type(self).__new__(type(self))
        dist.Work.__init__(twin)
        twin.__dict__.update(self.__dict__, _future=None, _promise=None, _after_wait=after_wait)
        return twin

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            for request in self.requests:
                request.wait(seconds(timeout))
        except TimeoutError as error:
            raise dist.DistBackendError(f"Operation timed out: {error}") from None
        except muster.Error as error:
            self._unwaited.mark_reported(error)
            raise
        if self._future is not None:
            # Callers expect its value to be there now, whichever thread gets to set it.
            self._settle(None)
            self._future.wait()
        if self._after_wait is not None:
            self._after_wait()
        return True

    def is_completed(self) -> bool:
        try:
            return all(request.test() for request in self.requests)
        except muster.Error:
            return True

    def exception(self) -> muster.Error | None:
        try:
            for request in self.requests:
                request.test()
        except muster.Error as error:
            self._unwaited.mark_reported(error)
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> Tensors:
        self.wait()
        return self._outputs

    def source_rank(self) -> int:
        self.wait()
        message = self.requests[0].wait() if self.requests else None
        if message is None:
            raise RuntimeError("only a receive has a source rank")
        return message[0]

    _source_rank = source_rank

    def get_future(self) -> Future[Tensors]:
        with _lock:
            if self._future is not None:
                return self._future
            promise = self._promise = Future()
            # `set_exception` stores a value that DDP takes for tensors, and crashes on. Raising in
            # a callback makes a future that has truly failed.
            future = self._future = promise.then(lambda done: done.wait())
        if watcher.is_calling():
            # A callback may wait for this future, as PowerSGD's do, on the thread that would complete it.
            with contextlib.suppress(muster.Error):
                for request in self.requests:
                    request.wait()
        self._when_finished(self._settle)
        return future

    def get_future_result(self) -> Future[int]:
        """The number of a `WorkResult`. The flight recorder and the profiler learn of the end from it."""
        if not self.requests:
            return _SUCCEEDED
        future: Future[int] = Future()

        def settle(failure: muster.Error | None) -> None:
            failed = WorkResult.TIMEOUT if isinstance(failure, muster.Timeout) else WorkResult.COMM_ERROR
            future.set_result((WorkResult.SUCCESS if failure is None else failed).value)

        self._when_finished(settle)
        return future

    def _when_finished(self, callback: Callable[[muster.Error | None], None]) -> None:
        """Calls back with the failure, if there is one: now, or later from the watcher's thread."""
        failure = None
        try:
            for request in self.requests:
                if not request.test():
                    watcher.watch(request, functools.partial(self._when_finished, callback))
                    return
        except muster.Error as error:
            failure = error
        callback(failure)

    def _settle(self, failure: muster.Error | None) -> None:
        with _lock:
            promise, self._promise = self._promise, None
        if promise is not None and failure is not None:
            self._unwaited.mark_reported(failure)
            promise.set_exception(failure)
        elif promise is not None:
            promise.set_result(self._outputs)


@untraced
class Message(Work):
    """A send or a receive, whose time runs from its wait."""

    def __init__(
        self,
        unwaited: Unwaited,
        tensors: Tensors,
        request: _native.Request,
        group: _native.Group,
        name: str,
        peer: int | None,
        default_timeout: Callable[[], float | None],
    ) -> None:
        super().__init__(unwaited, tensors, [request])
        self._group, self._name, self._peer, self._default_timeout = group, name, peer, default_timeout
        # Most sends have finished already, and can let go of their tensor.
        self.is_completed()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if seconds(timeout) is None:
            limit = self._default_timeout()
            try:
                self.requests[0].wait(limit)
            except TimeoutError:
                # The caller may not hold this work, which would otherwise take or give a later call's message.
                with contextlib.suppress(muster.Error):
                    self._group.abort()
                who, missing = ("any rank", []) if self._peer is None else (f"rank {self._peer}", [self._peer])
                reason = f"{self._name}: timed out after waiting {limit:g} s for {who}, which aborts the group"
                raise _errors.build("timeout", reason, missing, None) from None
            except muster.Error as error:
                self._unwaited.mark_reported(error)
                raise
        return super().wait(timeout)
