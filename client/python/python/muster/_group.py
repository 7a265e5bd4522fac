"""Joining a job, and its groups."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Self, TypeVar

from muster import _native, _objects
from muster._distribution import Distribution
from muster._errors import Error, invalid
from muster._leaving import leave_at_exit
from muster._operations import Data, Operations
from muster._redistribution import Redistribution, counting_refusal, empty_of

if TYPE_CHECKING:
    from numpy.typing import DTypeLike, NDArray

T = TypeVar("T")


class Group(Operations):
    """An ordered set of a job's ranks, as one of them sees it. `init` gives the first.

    Every rank makes the same collective calls in the same order; blocking and non-blocking calls
    match each other. Ctrl-C in a blocking call aborts the group.
    """

    __slots__ = ("__weakref__",)

    def __init__(self, native: _native.Group) -> None:
        self._native = leave_at_exit(native)

    @property
    def rank(self) -> int:
        """This rank's number in the group."""
        return self._native.rank

    @property
    def size(self) -> int:
        """The number of ranks in the group."""
        return self._native.size

    @property
    def world_ranks(self) -> list[int]:
        """Each member's number in the job."""
        return self._native.world_ranks()

    @property
    def nodes(self) -> list[int]:
        """Each member's node. Members with equal numbers share a daemon."""
        return self._native.nodes()

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike = float) -> NDArray[Any]:
        """A NumPy array in shared memory, which any of the job's groups uses where it lies."""
        import numpy as np  # Slow to import, and the `muster` command has no use for it.

        # This checks the shape and the dtype as NumPy would, and allocates one element.
        like = np.broadcast_to(np.empty((), dtype), shape)
        if like.dtype.hasobject:
            raise invalid("dtype", "shared memory cannot hold objects")
        return np.ndarray(like.shape, like.dtype, memoryview(self._native.alloc(like.nbytes)))

    def broadcast_object(self, obj: Any = None, root: int = 0) -> Any:
        """Gives every rank the root's `obj`, by way of pickle."""
        return _objects.broadcast(self._native, obj, root)

    def allgather_object(self, obj: T) -> list[T]:
        """Gives every rank's `obj` in rank order, by way of pickle."""
        return _objects.allgather(self._native, obj)

    def redistribute(self, out: Data | None, target: Distribution, x: Data | None, source: Distribution) -> None:
        """Moves an array: `x` is this rank's part of `source`, and `out` gets its part of `target`.

        Every rank calls it. One that holds nothing on one side may pass None there.
        """
        like, name = (out, "out") if x is None else (x, "x")
        with counting_refusal(self._native):
            if like is None:
                raise invalid("x", "the dtype must come from somewhere: pass an empty array as x or out")
            plan = Redistribution(self._native, target, source, like, name)
        plan.run(out, x)

    def plan_redistribution(self, target: Distribution, source: Distribution, dtype: Any = float) -> Redistribution:
        """Plans `redistribute` once, to be run many times. Planning waits for no other rank."""
        return Redistribution(self._native, target, source, empty_of(dtype), "dtype")

    def subgroup(self, ranks: Iterable[int]) -> Group:
        """Forms a group of `ranks`, in that order. Only they call this, and none waits for another."""
        return Group(self._native.subgroup(ranks))

    def duplicate(self) -> Group:
        """Forms a group of the same ranks, whose operations are independent of this one's."""
        return self.subgroup(range(self.size))

    def split(self, color: int | None, key: int = 0) -> Group | None:
        """A collective that forms a group for each color, ordered by key and then by rank. None joins none."""
        native = self._native.split(color, key)
        return None if native is None else Group(native)

    def shrink(self) -> Group:
        """Forms a group of the ranks that are left. Each survivor calls it once, and all get the same group."""
        return Group(self._native.shrink())

    def agree(self, flag: object) -> bool:
        """Whether all living members' flags are true. All get the same answer, even if the group has failed."""
        return self._native.agree(bool(flag))

    def grow(self, at_least: int = 1) -> Group:
        """Lets in the newcomers that wait, once they are `at_least` so many. Members keep their ranks.

        Every member calls it, and either all get the new world or none does. With `at_least=0` it never
        waits for a newcomer, and gives this same group if none has come.
        """
        native = self._native.grow(at_least)
        return self if native is None else Group(native)

    def abort(self) -> None:
        """Fails the group's pending and later operations on all its ranks. Any thread may call it."""
        self._native.abort()

    def close(self) -> None:
        """Gives up this rank's place, and raises any failure of a call that had already returned.

        Posted operations still run. The rank leaves the job with its last group and request.
        """
        self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # A failure on closing would hide the exception that caused it.
        with contextlib.nullcontext() if kind is None else contextlib.suppress(Error):
            self.close()

    def __repr__(self) -> str:
        return f"<muster.Group: rank {self.rank} of {self.size}>"


def init(
    *,
    job: str | None = None,
    rank: int | None = None,
    size: int | None = None,
    socket: str | PathLike[str] | None = None,
    rendezvous: str | None = None,
    timeout: float | None = None,
    token: str | None = None,
    algorithm: str | None = None,
    reproducible: bool | None = None,
    newcomer: bool = False,
) -> Group:
    """Joins a job, and gives the group of all its ranks once they have all joined.

    Each argument defaults to its variable, such as MUSTER_JOB, or else to what torchrun, mpirun or
    Slurm says. A process that no launcher started is a job of one. `timeout` is the deadline of
    the join and of each operation, in seconds; `math.inf` is none. A `newcomer`, as with
    MUSTER_NEWCOMER=1, has no rank or size, and waits until a `grow` of the running job lets it in.
    """
    return Group(
        _native.join(
            job=job,
            rank=rank,
            size=size,
            socket=socket,
            rendezvous=rendezvous,
            timeout=timeout,
            token=token,
            algorithm=algorithm,
            reproducible=reproducible,
            newcomer=newcomer,
        )
    )
