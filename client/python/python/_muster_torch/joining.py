"""Agreeing through torch's store on a fresh job and on its daemons, and joining it."""

import json
import logging
import os
import platform
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple

import muster
from muster import _errors, _native
from torch.distributed import PrefixStore, Store

from _muster_torch import private_daemon
from _muster_torch.private_daemon import DaemonLease

_WHAT_TO_START = (
    "run `muster keygen FILE` once, copy FILE to every node, and start `muster daemon --key-file FILE` on each"
)
# A store has no wait for one of two keys, so ranks poll it, at first often.
_SOONEST_POLL, _LATEST_POLL = 0.002, 0.1
# After this many seconds a rank says whom it is waiting for.
_QUIET_WAIT = 10


class Place(NamedTuple):
    """Where a rank runs."""

    host: str
    # Equal for ranks that could share a private daemon.
    node: str
    socket: str
    # Equal for ranks that have the same daemon. Empty if none answers.
    daemon: str
    # The daemon's. Empty if it has no network port.
    address: str
    # Why the rank may not use the daemon, if it may not.
    refusal: str = ""


class Plan(NamedTuple):
    """What rank 0 has decided."""

    rendezvous: str = ""
    private_socket: str = ""
    # Why the job cannot run, if it cannot.
    error_kind: str = ""
    error: str = ""


def locate(socket: str) -> Place:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    # Containers on one machine share no files, and torchrun may be told that one machine is several nodes.
    node = f"{boot} {platform.node()} {os.readlink('/proc/self/ns/mnt')} {os.environ.get('GROUP_RANK')} {socket}"
    try:
        address = _native.daemon_address(socket)
    except (muster.NoDaemon, muster.DaemonLost):
        return Place(platform.node(), node, socket, "", "")
    except muster.Error as error:
        return Place(platform.node(), node, socket, "", "", str(error))
    file = os.stat(socket)
    return Place(platform.node(), node, socket, f"{boot} {file.st_dev} {file.st_ino}", address)


def decide(places: list[Place], start_private_daemon: Callable[[], DaemonLease]) -> tuple[Plan, DaemonLease | None]:
    def refuse(kind: str, ranks: list[int], problem: str) -> tuple[Plan, None]:
        first, more = places[ranks[0]], f" and {len(ranks) - 1} more" if len(ranks) > 1 else ""
        where = f"{first.socket} on {first.host} (rank {ranks[0]}{more})"
        return Plan(error_kind=kind, error=f"this job has several nodes, but {problem} {where}: {_WHAT_TO_START}"), None

    for rank, place in enumerate(places):
        if place.refusal:
            return Plan(error_kind="refused", error=f"rank {rank} on {place.host}: {place.refusal}"), None
    if without := [rank for rank, place in enumerate(places) if not place.daemon]:
        if len({place.node for place in places}) > 1:
            return refuse("no_daemon", without, "there is no daemon at")
        if "MUSTER_SOCKET" in os.environ:
            logging.getLogger("muster").warning("no daemon at %s: starting a private one", places[0].socket)
        try:
            lease = start_private_daemon()
        except (muster.NoDaemon, OSError) as error:
            return Plan(error_kind="no_daemon", error=str(error)), None
        return Plan(private_socket=lease.socket), lease
    if len({place.daemon for place in places}) == 1:
        return Plan(), None
    if closed := [rank for rank, place in enumerate(places) if not place.address]:
        return refuse("unreachable", closed, "no network port is open in the daemon at")
    return Plan(rendezvous=os.environ.get("MUSTER_RENDEZVOUS") or places[0].address), None


def _polls(rank: int, size: int, timeout: timedelta, missing: Callable[[], list[int]]) -> Iterator[None]:
    """Yields whenever it is time to look at the store again. Unlike the store's own wait, it answers Ctrl-C."""

    def awaited(ranks: list[int]) -> str:
        more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
        return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:8]))}{more}" if ranks else "another rank"

    start, pause, has_told = time.monotonic(), _SOONEST_POLL, False
    while True:
        yield
        waited = time.monotonic() - start
        if waited > timeout.total_seconds():
            ranks = missing()
            raise _errors.build("timeout", f"{awaited(ranks)} did not join within {timeout}", ranks, None)
        if waited > _QUIET_WAIT and not has_told:
            has_told, source = True, "its numbers come from torch.distributed"
            print(
                f"muster: rank {rank} of {size} is waiting for {awaited(missing())} to join; {source}", file=sys.stderr
            )
        time.sleep(pause)
        pause = min(pause * 1.2, _LATEST_POLL)


def _absent(store: Store, prefix: str, size: int) -> list[int]:
    """The ranks after the first that have not set their key."""
    return [rank for rank in range(1, size) if not store.check([f"{prefix}/{rank}"])]


def _await_others(store: Store, prefix: str, size: int, timeout: timedelta) -> None:
    keys = [f"{prefix}/{rank}" for rank in range(1, size)]
    for _ in _polls(0, size, timeout, lambda: _absent(store, prefix, size)):
        if not keys or store.check(keys):
            return


def _lead(store: Store, place: Place, size: int, timeout: timedelta) -> tuple[str, Plan, DaemonLease | None]:
    job = f"torch-{uuid.uuid4().hex}"
    store.set("offer", job)
    _await_others(store, f"{job}/place", size, timeout)
    # A store outlives a destroyed group, so an offer that has a plan must not be found by the next.
    store.set("offer", "")
    places = [place, *(Place(*json.loads(store.get(f"{job}/place/{rank}"))) for rank in range(1, size))]
    plan, lease = decide(places, lambda: private_daemon.start(timeout.total_seconds()))
    store.set(f"{job}/plan", json.dumps(plan))
    if plan.error:
        # The store may live in this process, which is about to raise.
        _await_others(store, f"{job}/told", size, timeout)
    return job, plan, lease


def _follow(store: Store, place: Place, rank: int, size: int, timeout: timedelta) -> tuple[str, Plan]:
    job = ""

    def missing() -> list[int]:
        return job and _absent(store, f"{job}/place", size) or [0]

    for _ in _polls(rank, size, timeout, missing):
        if job and store.check([f"{job}/plan"]):
            break
        # An offer may be left from an attempt that crashed. Rank 0 then replaces it.
        offer = store.get("offer").decode() if store.check(["offer"]) else ""
        if offer and offer != job:
            job = offer
            store.set(f"{job}/place/{rank}", json.dumps(place))
    plan = Plan(*json.loads(store.get(f"{job}/plan")))
    if plan.error:
        store.set(f"{job}/told/{rank}", "")
    return job, plan


def join(store: Store, rank: int, size: int, timeout: timedelta) -> tuple[_native.Group, DaemonLease | None]:
    """Joins a new job. Gives the lease of its private daemon too, if it has one."""
    store = PrefixStore("muster", store)
    place = locate(_native.default_socket())
    if rank == 0:
        job, plan, lease = _lead(store, place, size, timeout)
    else:
        job, plan = _follow(store, place, rank, size, timeout)
        lease = DaemonLease(plan.private_socket) if plan.private_socket else None
    if plan.error:
        raise _errors.build(plan.error_kind, plan.error, [], None)
    socket, seconds = plan.private_socket or place.socket, timeout.total_seconds()
    group = _native.join(job=job, rank=rank, size=size, socket=socket, rendezvous=plan.rendezvous, timeout=seconds)
    return group, lease
