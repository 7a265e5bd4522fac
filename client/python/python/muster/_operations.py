"""Every operation, in its blocking form and its non-blocking one."""

from collections.abc import Iterable
from typing import Any, Literal, TypeAlias, cast

from muster import _native
from muster._request import Received, Request

# A NumPy array, a CPU tensor or any buffer. No one type covers those on every Python that we support.
Data: TypeAlias = Any
Counts: TypeAlias = Iterable[int]
Compress: TypeAlias = Literal["bf16", "int8"] | None


class Operations:
    """The operations of a `Group`. A buffer counts as its elements in row-major order, whatever its shape.

    Counts are in elements, and blocks lie back to back. The smaller buffer of an allgather or a reduce-scatter may be
    this rank's block of the larger. A buffer cannot be resized under an operation, which for tensors needs PyTorch
    2.13; after `set_`, the result goes to the storage that the tensor had at the call.
    """

    __slots__ = ("_native",)

    _native: _native.Group

    def _post(self, delta: bool, *call: Any) -> Request[Any]:
        if not delta:
            return Request(self._native.post(*call))
        request = self._native.post(*call, delta=True)
        return Request(request, _native.Delta(self._native, request))

    def barrier(self) -> None:
        """Returns once every rank has called."""
        self._native.run("barrier")

    def ibarrier(self) -> Request[None]:
        """Starts `barrier`."""
        return Request(self._native.post("barrier"))

    def broadcast(self, x: Data, root: int = 0) -> None:
        """Copies the root's `x` into every other rank's."""
        self._native.run("broadcast", x, x, None, root)

    def ibroadcast(self, x: Data, root: int = 0, *, delta: bool = False) -> Request[None]:
        """Starts `broadcast`. With `delta`, the root marks `x` as it goes, and the others can use what has arrived."""
        return self._post(delta, "broadcast", x, x, None, root)

    def reduce(
        self, x: Data, op: str = "sum", root: int = 0, *, out: Data | None = None, compress: Compress = None
    ) -> None:
        """Combines every rank's `x` into the root's, or into its `out`. `compress`: see `allreduce`."""
        self._native.run("reduce", x if out is None else out, x, op, root, None, None, None, compress)

    def ireduce(
        self,
        x: Data,
        op: str = "sum",
        root: int = 0,
        *,
        out: Data | None = None,
        delta: bool = False,
        compress: Compress = None,
    ) -> Request[None]:
        """Starts `reduce`. With `delta`, `x` is marked as it is written, and the root can use what has arrived."""
        return self._post(delta, "reduce", x if out is None else out, x, op, root, None, None, None, compress)

    def allreduce(self, x: Data, op: str = "sum", *, out: Data | None = None, compress: Compress = None) -> None:
        """Combines every rank's `x` into each rank's, or into `out`. All get the same bits.

        With `compress`, a sum or average of float32 crosses the network as "bf16" or "int8", and is still added as
        float32. It is then off by up to 0.8% (1.2% across racks) of the sum of its terms' magnitudes, where with "int8"
        a term counts as the greatest in its run of 64. Infinities and NaNs stay in their own elements. A group on one
        node is not compressed.
        """
        self._native.run("allreduce", x if out is None else out, x, op, None, None, None, None, compress)

    def iallreduce(
        self, x: Data, op: str = "sum", *, out: Data | None = None, delta: bool = False, compress: Compress = None
    ) -> Request[None]:
        """Starts `allreduce`. With `delta`, `x` is marked as it is written, and what has arrived can be used."""
        return self._post(delta, "allreduce", x if out is None else out, x, op, None, None, None, None, compress)

    def scan(self, x: Data, op: str = "sum", *, out: Data | None = None) -> None:
        """Combines the `x` of all ranks up to this one into `x`, or into `out`."""
        self._native.run("scan", x if out is None else out, x, op)

    def iscan(self, x: Data, op: str = "sum", *, out: Data | None = None) -> Request[None]:
        """Starts `scan`."""
        return Request(self._native.post("scan", x if out is None else out, x, op))

    def exscan(self, x: Data, op: str = "sum", *, out: Data | None = None) -> None:
        """As `scan`, over the ranks before this one. Rank 0's buffers are left alone."""
        self._native.run("exscan", x if out is None else out, x, op)

    def iexscan(self, x: Data, op: str = "sum", *, out: Data | None = None) -> Request[None]:
        """Starts `exscan`."""
        return Request(self._native.post("exscan", x if out is None else out, x, op))

    def gather(self, out: Data | None, x: Data, root: int = 0) -> None:
        """Puts every rank's `x` in the root's `out`, in rank order."""
        self._native.run("gather", out, x, None, root)

    def igather(self, out: Data | None, x: Data, root: int = 0) -> Request[None]:
        """Starts `gather`."""
        return Request(self._native.post("gather", out, x, None, root))

    def gatherv(self, out: Data | None, counts: Counts | None, x: Data, root: int = 0) -> None:
        """As `gather`, where rank i gives `counts[i]` elements. Only the root needs the counts."""
        self._native.run("gatherv", out, x, None, root, None, counts)

    def igatherv(self, out: Data | None, counts: Counts | None, x: Data, root: int = 0) -> Request[None]:
        """Starts `gatherv`."""
        return Request(self._native.post("gatherv", out, x, None, root, None, counts))

    def scatter(self, out: Data, x: Data | None, root: int = 0) -> None:
        """Cuts the root's `x` into equal blocks, and puts block i in rank i's `out`."""
        self._native.run("scatter", out, x, None, root)

    def iscatter(self, out: Data, x: Data | None, root: int = 0) -> Request[None]:
        """Starts `scatter`."""
        return Request(self._native.post("scatter", out, x, None, root))

    def scatterv(self, out: Data, x: Data | None, counts: Counts | None, root: int = 0) -> None:
        """As `scatter`, where block i has `counts[i]` elements. Only the root needs the counts."""
        self._native.run("scatterv", out, x, None, root, None, None, counts)

    def iscatterv(self, out: Data, x: Data | None, counts: Counts | None, root: int = 0) -> Request[None]:
        """Starts `scatterv`."""
        return Request(self._native.post("scatterv", out, x, None, root, None, None, counts))

    def allgather(self, out: Data, x: Data) -> None:
        """Puts every rank's `x` in each rank's `out`, in rank order."""
        self._native.run("allgather", out, x)

    def iallgather(self, out: Data, x: Data) -> Request[None]:
        """Starts `allgather`."""
        return Request(self._native.post("allgather", out, x))

    def allgatherv(self, out: Data, counts: Counts, x: Data) -> None:
        """As `allgather`, where rank i gives `counts[i]` elements."""
        self._native.run("allgatherv", out, x, None, None, None, counts)

    def iallgatherv(self, out: Data, counts: Counts, x: Data) -> Request[None]:
        """Starts `allgatherv`."""
        return Request(self._native.post("allgatherv", out, x, None, None, None, counts))

    def reduce_scatter(self, out: Data, x: Data, op: str = "sum", *, compress: Compress = None) -> None:
        """Combines every rank's `x`, and puts block i of the result in rank i's `out`. `compress`: see `allreduce`."""
        self._native.run("reduce_scatter", out, x, op, None, None, None, None, compress)

    def ireduce_scatter(self, out: Data, x: Data, op: str = "sum", *, compress: Compress = None) -> Request[None]:
        """Starts `reduce_scatter`."""
        return Request(self._native.post("reduce_scatter", out, x, op, None, None, None, None, compress))

    def reduce_scatterv(self, out: Data, x: Data, counts: Counts, op: str = "sum") -> None:
        """As `reduce_scatter`, where block i has `counts[i]` elements."""
        self._native.run("reduce_scatterv", out, x, op, None, None, None, counts)

    def ireduce_scatterv(self, out: Data, x: Data, counts: Counts, op: str = "sum") -> Request[None]:
        """Starts `reduce_scatterv`."""
        return Request(self._native.post("reduce_scatterv", out, x, op, None, None, None, counts))

    def alltoall(self, out: Data, x: Data) -> None:
        """Puts block j of rank i's `x` in block i of rank j's `out`."""
        self._native.run("alltoall", out, x)

    def ialltoall(self, out: Data, x: Data) -> Request[None]:
        """Starts `alltoall`."""
        return Request(self._native.post("alltoall", out, x))

    def alltoallv(self, out: Data, recv_counts: Counts, x: Data, send_counts: Counts) -> None:
        """As `alltoall`, with blocks of these lengths, back to back."""
        self._native.run("alltoallv", out, x, None, None, None, recv_counts, send_counts)

    def ialltoallv(self, out: Data, recv_counts: Counts, x: Data, send_counts: Counts) -> Request[None]:
        """Starts `alltoallv`."""
        return Request(self._native.post("alltoallv", out, x, None, None, None, recv_counts, send_counts))

    def send(self, x: Data, dest: int, tag: int = 0) -> None:
        """Sends `x`. A long message may wait for its receive."""
        self._native.run("send", None, x, None, dest, tag)

    def isend(self, x: Data, dest: int, tag: int = 0, *, delta: bool = False) -> Request[None]:
        """Starts `send`. With `delta`, `x` is written afterwards, and leaves as it is marked."""
        return self._post(delta, "send", None, x, None, dest, tag)

    def recv(self, x: Data, source: int | None = None, tag: int | None = None) -> Received:
        """Takes a message that fits in `x`. None matches any source, or any tag."""
        return Received(*cast("tuple[int, int, int]", self._native.run("recv", x, None, None, source, tag)))

    def irecv(
        self, x: Data, source: int | None = None, tag: int | None = None, *, delta: bool = False
    ) -> Request[Received]:
        """Starts `recv`. With `delta`, what has arrived can be used."""
        return self._post(delta, "recv", x, None, None, source, tag)
