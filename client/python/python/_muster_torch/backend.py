"""The c10d Backend: making a group, its settings, and its end."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import muster
import torch
from muster import _native
from muster._watcher import watcher
from torch._C import _distributed_c10d as c10d

from _muster_torch import hooks, joining, torch_release
from _muster_torch.collectives import Collectives
from _muster_torch.private_daemon import DaemonLease
from _muster_torch.untraced import untraced

# Whether torch's C++ calls the methods of a subclass. Where it does not, `older.kernels` does.
CAN_SUBCLASS = torch_release() >= (2, 14)
_Base: Any = c10d.Backend if CAN_SUBCLASS else object


@untraced
class Backend(Collectives, _Base):
    """One rank's part of a group."""

    # The default group's, if that is Muster's. Other groups are formed within its job.
    world: Backend | None = None

    supports_splitting = True
    supports_coalescing = False
    supports_time_estimate = _supports_time_estimate = False
    supports_shrinking = supports_reconfigure = supports_window = False

    def __init__(
        self, group: _native.Group, timeout: timedelta, global_ranks: Sequence[int], lease: DaemonLease | None
    ) -> None:
        if CAN_SUBCLASS:
            _Base.__init__(self, group.rank, group.size)
        Collectives.__init__(self, group)
        self._lease = lease
        self._options = c10d.Backend.Options("muster", timeout)
        self.global_ranks = list(global_ranks)
        self._options.global_ranks_in_group = self.global_ranks
        self.set_timeout(timeout)

    def rank(self) -> int:
        return self._group.rank

    def size(self) -> int:
        return self._group.size

    def getBackendName(self) -> str:
        return "muster"

    name = _get_backend_name = getBackendName

    @property
    def options(self) -> c10d.Backend.Options:
        return self._options

    def set_timeout(self, timeout: timedelta) -> None:
        self._options._timeout = timeout
        super().set_timeout(timeout)

    _set_default_timeout = set_timeout

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero, so there is nothing to agree on."""

    def _get_sequence_number_for_group(self) -> int:
        return self.calls

    def eager_connect_single_device(self, device: torch.device) -> None:
        """The group is connected already."""

    def split(self, store: object, ranks: Sequence[int], opts: c10d.Backend.Options) -> Backend | None:
        return self.subgroup(ranks, opts._timeout) if self._group.rank in ranks else None

    def subgroup(self, ranks: Sequence[int], timeout: timedelta) -> Backend:
        global_ranks = [self.global_ranks[rank] for rank in ranks]
        return Backend(self._group.subgroup(ranks), timeout, global_ranks, self._lease)

    def abort(self) -> None:
        with contextlib.suppress(muster.Error):
            self._group.abort()
        self._close()

    def shutdown(self) -> None:
        if failure := self._close():
            warnings.warn(f"on closing a process group: {failure}", RuntimeWarning, stacklevel=3)

    def _close(self) -> muster.Error | None:
        """Never raises a failure, since torch would then keep a group that it can neither use nor destroy."""
        for request in list(self._unwaited.requests):
            self._unwaited.finish(request)
        if Backend.world is self:
            Backend.world = None
        try:
            self._group.close(is_reported=self._unwaited.is_reported)
        except muster.Error as failure:
            return failure
        finally:
            self._lease = None
        return None


@untraced
def prepare() -> None:
    """Comes before any group is made."""
    # An `atexit` handler may be the first to need it, and cannot start a thread.
    with contextlib.suppress(RuntimeError):
        watcher.start()
    hooks.replace_builtin_fp16()


@untraced
def create(options: Any) -> Backend:
    """Makes this rank's part of a new group. Only its members call this."""
    ranks, size = options.global_ranks_in_group, options.group_size
    if ranks and Backend.world is not None:
        return Backend.world.subgroup(ranks, options.timeout)
    group, lease = joining.join(options.store, options.group_rank, size, options.timeout)
    backend = Backend(group, options.timeout, ranks or range(size), lease)
    if not ranks:
        Backend.world = backend
    return backend
