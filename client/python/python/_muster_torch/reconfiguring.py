"""c10d's reconfiguration, in which the program says who a group's ranks are. Each configuration is a job of its own.

The peers may share no store, so a handle holds all that the others must know of its rank.
"""

from __future__ import annotations

import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn, cast

from muster import _errors, _native

from _muster_torch import joining, private_daemon
from _muster_torch.backend import Backend
from _muster_torch.older import process_group
from _muster_torch.private_daemon import DaemonLease
from _muster_torch.untraced import untraced
from _muster_torch.work import Work, seconds

_PREFIX = "muster:"


class _Unconfigured:
    """Stands for the group of a backend that has none."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def _ignore(self, *_: object, **__: object) -> None:
        pass

    set_timeout = abort = close = _ignore

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise _errors.invalid("group", "it was made with enable_reconfigure, and needs a successful reconfigure first")

    run = post = subgroup = count_refusal = _refuse


def _read(handle: str) -> tuple[str, Path, joining.Place]:
    """Gives a rank's name, the folder in which it would start a private daemon, and where it runs."""
    try:
        name, folder, *place = json.loads(handle.removeprefix(_PREFIX))
        return name, Path(folder), joining.Place(*place)
    except (ValueError, TypeError):
        raise _errors.invalid("handles", f"{handle!r} is not from a muster backend") from None


@untraced
class ReconfigurableBackend(Backend):
    supports_reconfigure = True

    def __init__(self, options: Any) -> None:
        ranks, size = options.global_ranks_in_group, options.group_size
        super().__init__(cast(_native.Group, _Unconfigured(options.group_rank, size)), options.timeout, ranks, None)
        self._is_default = not ranks
        self._name = secrets.token_hex(16)
        self._used: set[int] = set()

    def _use(self, group: _native.Group) -> None:
        if isinstance(group, _Unconfigured):
            self._group, self._is_on_one_node = group, False
        else:
            super()._use(group)

    def get_reconfigure_handle(self) -> str:
        place = joining.locate(_native.default_socket())
        return _PREFIX + json.dumps([self._name, str(private_daemon.parent_folder()), *place])

    def reconfigure(self, opts: Any) -> Work:
        """Returns once all the peers have joined."""
        handles: Iterable[str] = sorted(opts.handles) if isinstance(opts.handles, set) else opts.handles
        peers = [_read(handle) for handle in handles]
        names = [name for name, _, _ in peers]
        if self._name not in names or len(set(names)) < len(names):
            raise _errors.invalid("handles", "they must be those of distinct ranks, and this rank's among them")
        if opts.uuid in self._used:
            raise _errors.invalid("uuid", f"{opts.uuid} was already used: each reconfigure needs a fresh one")
        self._used.add(opts.uuid)
        self._leave()
        timeout: timedelta = opts.timeout if seconds(opts.timeout) else self._options._timeout
        rank, limit = names.index(self._name), timeout.total_seconds()
        job = hashlib.sha256(json.dumps([opts.uuid, names]).encode()).hexdigest()
        folder = peers[0][1] / f"muster-{job[32:48]}"

        def reach_private_daemon() -> DaemonLease:
            return private_daemon.start(limit, folder) if rank == 0 else private_daemon.await_start(limit, folder)

        places = [place for _, _, place in peers]
        plan, self._lease = joining.decide(places, reach_private_daemon)
        if plan.error:
            raise _errors.build(plan.error_kind, plan.error, [], None)
        # The host that MUSTER_RENDEZVOUS names may be one that has gone.
        socket, rendezvous = plan.private_socket or places[rank].socket, plan.rendezvous and places[0].address
        job, size = f"torch-{job[:32]}", len(peers)
        self._use(_native.join(job=job, rank=rank, size=size, socket=socket, rendezvous=rendezvous, timeout=limit))
        self.set_timeout(self._options._timeout)
        self.global_ranks = self._options.global_ranks_in_group = list(range(size))
        if self._is_default:
            Backend.world = self
        return Work(self._unwaited, [])

    def _leave(self) -> None:
        """Work that is still pending fails. Without any, a slower peer may yet finish the last collective."""
        if all(Work(self._unwaited, [], [request]).is_completed() for request in list(self._unwaited.requests)):
            self._close()
        else:
            self.abort()
        self._use(cast(_native.Group, _Unconfigured(self.rank(), self.size())))


@untraced
class ProcessGroup(process_group.ProcessGroup):
    """torch keeps a backend's rank and size where Python cannot change them, but asks a group's subclass first."""

    def getRank(self) -> int:
        return self.backend.rank()

    def getSize(self) -> int:
        return self.backend.size()

    rank, size = getRank, getSize


@untraced
def create(options: Any, helper: Mapping[str, Any]) -> process_group.ProcessGroup:
    """Makes a group that waits for nobody, and has no peers until it is reconfigured."""
    return process_group.create(ReconfigurableBackend(options), helper, ProcessGroup)
