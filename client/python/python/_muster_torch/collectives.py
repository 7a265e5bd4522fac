"""A c10d Backend's calls, as Muster's operations."""

import functools
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, Literal

import muster
import torch
import torch.distributed as dist
from muster import _native
from muster._errors import invalid
from muster._leaving import leave_at_exit
from torch import Tensor
from torch.autograd import _profiler_enabled
from torch.autograd.profiler import record_function

from _muster_torch import sparse
from _muster_torch.untraced import untraced
from _muster_torch.unwaited import Unwaited
from _muster_torch.work import NO_TIMEOUT, Message, Tensors, Work, seconds

# One of torch's option classes, which share no base.
Options = Any
# The arguments of `_native.Group.run`.
Call = tuple[Any, ...]
Shapes = Sequence[tuple[torch.Size, torch.dtype]]
# Is given a call's name, its inputs and its outputs. Gives a list, whose last item is to be set to the call's requests.
Recorder = Callable[[str, Shapes, Shapes], list[Any]]

# What each of torch's option classes starts with, for a program that calls the backend itself and passes none.
_DEFAULTS = SimpleNamespace(
    asyncOp=True, timeout=NO_TIMEOUT, reduceOp=dist.ReduceOp(dist.ReduceOp.SUM), rootRank=0, rootTensor=0
)

# The least bytes for which the copies to and from the daemon cost more than a round trip on a fast network.
_BUCKET = 1 << 20

# By hash, which is a ReduceOp's number and the quickest way to get it.
_OPS = {
    hash(dist.ReduceOp(op)): name
    for op, name in [
        (dist.ReduceOp.SUM, "sum"),
        (dist.ReduceOp.AVG, "avg"),
        (dist.ReduceOp.PRODUCT, "prod"),
        (dist.ReduceOp.MIN, "min"),
        (dist.ReduceOp.MAX, "max"),
        (dist.ReduceOp.BAND, "band"),
        (dist.ReduceOp.BOR, "bor"),
        (dist.ReduceOp.BXOR, "bxor"),
    ]
}
_FOLDS = {
    "sum": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
}


@untraced
class Collectives:
    """torch's C++ calls these methods by these names."""

    def __init__(self, group: _native.Group) -> None:
        self._use(group)
        self._timeout: float | None = None
        self._unwaited = Unwaited()
        self.calls = 0
        # For releases of torch that neither record a Python backend's calls nor pass on its work.
        self.record: Recorder | None = None
        self.pass_on: Callable[[Work], None] | None = None

    def _use(self, group: _native.Group) -> None:
        self._group = leave_at_exit(group)
        self._is_on_one_node = len(set(group.nodes())) == 1

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = seconds(timeout)
        self._group.set_timeout(self._timeout or math.inf)

    def _refusal(self, argument: str, reason: str) -> muster.Error:
        """A collective that is refused still counts, so that no later one takes its place."""
        self._group.count_refusal()
        return invalid(argument, reason)

    def _terms(self, x: Any, opts: Options) -> tuple[Any, str]:
        """What this rank gives to a reduction of a tensor or a list of them, and the reduction's name."""
        op = opts.reduceOp
        if name := _OPS.get(hash(op)):
            return x, name
        if op.op != dist.ReduceOp.PREMUL_SUM:
            raise self._refusal("op", f"the muster backend has no {op.op.name}")

        def scaled(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                raise self._refusal("op", f"PREMUL_SUM needs floats, not {tensor.dtype}")
            return (tensor.detach() * op.factor).to(tensor.dtype)

        return scaled(x) if isinstance(x, Tensor) else list(map(scaled, x)), "sum"

    def _only(self, items: Sequence[Any]) -> Any:
        """torch wraps each argument in a list, from the days of several devices to a process."""
        if len(items) != 1:
            raise self._refusal("tensors", f"this call takes a list of one, not of {len(items)}")
        return items[0]

    def _check_alike(self, tensors: Tensors) -> None:
        if len({(tensor.shape, tensor.dtype, tensor.layout) for tensor in tensors}) != 1:
            raise self._refusal("tensors", "expected one or more, all of one shape, dtype and layout")

    def _counts(self, name: str, tensor: Tensor, splits: Sequence[int]) -> list[int]:
        """The elements in each of a tensor's splits, which torch counts in rows."""
        rows, size = tensor.shape[0] if tensor.dim() else 1, self._group.size
        lengths = list(splits) or [rows // size] * size
        if sum(lengths) != rows:
            raise self._refusal(name, f"splits of {lengths} do not add up to the tensor's {rows} rows")
        row = math.prod(tensor.shape[1:])
        return [length * row for length in lengths]

    def _observe(self, name: str, inputs: Tensors, outputs: Tensors, start: Callable[[], Work]) -> Work:
        """Every call starts here, where it is counted and shown to the profiler."""
        self.calls += 1
        entry = None
        if self.record:
            given = _shapes(inputs)
            entry = self.record(name, given, given if outputs is inputs else _shapes(outputs))
        try:
            work = _profile(name, start) if _profiler_enabled() else start()
        except muster.Error as error:
            self._unwaited.mark_reported(error)
            raise
        if entry:
            entry[-1] = work.requests
        if self.pass_on:
            self.pass_on(work)
        return work

    def _start(self, name: str, opts: Options, inputs: Tensors, outputs: Tensors, *calls: Call) -> Work:
        def start() -> Work:
            timeout = seconds(opts.timeout)
            if opts.asyncOp:
                is_bucket = torch._C._current_graph_task_id() != -1 and sum(x.nbytes for x in inputs) >= _BUCKET
                return Work(self._unwaited, outputs, [self._post(call, timeout, is_bucket) for call in calls])
            for call in calls:
                self._group.run(*call, timeout=timeout)
            return Work(self._unwaited, outputs)

        return self._observe(name, inputs, outputs, start)

    def _post(self, call: Call, timeout: float | None, is_bucket: bool = False) -> _native.Request:
        # A thread of this process needs no copy of the tensors, and no daemon. Across nodes the daemon overlaps
        # operations with each other and finishes them after an exit, neither of which matters for a backward pass's
        # large buckets.
        request = self._group.post(*call, timeout=timeout, queued=is_bucket or self._is_on_one_node)
        self._unwaited.add(request)
        return request

    def allreduce_at_once(self, x: Tensor, opts: Options) -> Work | None:
        """A blocking `allreduce` of one dense tensor, in the fewest steps: they take as long as a network.

        It is for a caller that sets no timeout, has no profiler on, and takes `None` for finished work.
        """
        if (op := _OPS.get(hash(opts.reduceOp))) is None:
            return self.allreduce([x], opts)
        self.calls += 1
        entry = self.record and self.record("all_reduce", shapes := ((x.shape, x.dtype),), shapes)
        try:
            self._group.run("allreduce", x, x, op)
        except muster.Error as error:
            self._unwaited.mark_reported(error)
            raise
        if entry:
            entry[-1] = ()
        return None

    def allreduce(self, tensors: Tensors, opts: Options = _DEFAULTS) -> Work:
        if len(tensors) == 1 and not tensors[0].is_sparse:
            call = ("allreduce", tensors[0], *self._terms(tensors[0], opts))
            return self._start("all_reduce", opts, tensors, tensors, call)
        # Several tensors are combined with each other too, and all get the result.
        self._check_alike(tensors)
        terms, op = self._terms([tensor.detach() for tensor in tensors], opts)
        if op not in _FOLDS or tensors[0].is_sparse and op != "sum":
            raise self._refusal("op", f"{'sparse' if tensors[0].is_sparse else 'several'} tensors have no {op}")
        own = functools.reduce(_FOLDS[op], terms)
        if not own.is_sparse:
            return self._start("all_reduce", opts, tensors, tensors, *(("allreduce", t, own, op) for t in tensors))

        def add_sparse() -> Work:
            total = sparse.allreduce(self._group, own, seconds(opts.timeout))
            with torch.no_grad():
                return Work(self._unwaited, [tensor.copy_(total) for tensor in tensors])

        return self._observe("sparse_all_reduce", tensors, tensors, add_sparse)

    allreduce_sparse = allreduce

    def average_compressed(self, tensor: Tensor, compress: str) -> Work:
        """For the hooks of `muster.ddp`, since torch's options have no place for compression."""
        call = ("allreduce", tensor, tensor, "avg", None, None, None, None, compress)
        return self._start("all_reduce", _DEFAULTS, [tensor], [tensor], call)

    def allreduce_coalesced(self, tensors: Tensors, opts: Options = _DEFAULTS) -> Work:
        calls = (("allreduce", tensor, *self._terms(tensor, opts)) for tensor in tensors)
        return self._start("all_reduce", opts, tensors, tensors, *calls)

    def broadcast(self, tensors: Tensors, opts: Options = _DEFAULTS) -> Work:
        root, first = opts.rootRank, opts.rootTensor
        if not 0 <= first < len(tensors):
            raise self._refusal("tensors", f"a list of {len(tensors)} has no root tensor {first}")
        if len(tensors) > 1:
            self._check_alike(tensors)
            for tensor in tensors if self._group.rank == root else []:
                tensor.detach().copy_(tensors[first])
        return self._start("broadcast", opts, tensors, tensors, *(("broadcast", t, t, None, root) for t in tensors))

    def reduce(self, tensors: Tensors, opts: Options = _DEFAULTS) -> Work:
        tensor = self._only(tensors)
        call = ("reduce", tensor, *self._terms(tensor, opts), opts.rootRank)
        return self._start("reduce", opts, tensors, tensors, call)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Options = _DEFAULTS) -> Work:
        # Each list of outputs gets all of every rank's inputs.
        if not inputs or len(outputs) != len(inputs):
            raise self._refusal("tensors", f"{len(inputs)} inputs are given, and {len(outputs)} lists of outputs")
        step = len(inputs)
        calls = (("allgatherv", list(blocks[at::step]), x) for blocks in outputs for at, x in enumerate(inputs))
        return self._start("all_gather", opts, inputs, [block for blocks in outputs for block in blocks], *calls)

    def _check_paired(self, inputs: Tensors, *lists: Tensors) -> None:
        for outputs in lists:
            if len(outputs) != len(inputs):
                raise self._refusal("tensors", f"{len(inputs)} inputs are given, and {len(outputs)} outputs")

    def allgather_coalesced(self, outputs: list[Tensors], inputs: Tensors, opts: Options = _DEFAULTS) -> Work:
        self._check_paired(inputs, *outputs)
        by_input = zip(zip(*outputs, strict=True), inputs, strict=True)
        calls = (("allgatherv", list(blocks), tensor) for blocks, tensor in by_input)
        return self._start("all_gather", opts, inputs, [tensor for of_rank in outputs for tensor in of_rank], *calls)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Options = _DEFAULTS) -> Work:
        return self._start("all_gather", opts, [input], [output], ("allgather", output, input))

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options = _DEFAULTS) -> Work:
        self._check_paired(inputs, outputs)
        calls = (("allgather", *pair) for pair in zip(outputs, inputs, strict=True))
        return self._start("all_gather", opts, inputs, outputs, *calls)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Options = _DEFAULTS) -> Work:
        blocks = list(self._only(outputs)) if outputs else []
        return self._start("gather", opts, inputs, blocks, ("gatherv", blocks, self._only(inputs), None, opts.rootRank))

    def gather_single(self, output: Tensor, input: Tensor, opts: Options = _DEFAULTS) -> Work:
        return self._start("gather", opts, [input], [output], ("gather", output, input, None, opts.rootRank))

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = _DEFAULTS) -> Work:
        blocks = list(self._only(inputs)) if inputs else []
        call = ("scatterv", self._only(outputs), blocks, None, opts.rootRank)
        return self._start("scatter", opts, blocks, outputs, call)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Options = _DEFAULTS) -> Work:
        blocks = list(self._only(inputs))
        call = ("reduce_scatterv", self._only(outputs), *self._terms(blocks, opts))
        return self._start("reduce_scatter", opts, blocks, outputs, call)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Options = _DEFAULTS) -> Work:
        call = ("reduce_scatter", output, *self._terms(input, opts))
        return self._start("reduce_scatter", opts, [input], [output], call)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Options = _DEFAULTS) -> Work:
        self._check_paired(inputs, outputs)
        calls = (("reduce_scatter", output, *self._terms(x, opts)) for output, x in zip(outputs, inputs, strict=True))
        return self._start("reduce_scatter", opts, inputs, outputs, *calls)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Options = _DEFAULTS) -> Work:
        return self._start("all_to_all", opts, inputs, outputs, ("alltoallv", list(outputs), list(inputs)))

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_splits: Sequence[int],
        input_splits: Sequence[int],
        opts: Options = _DEFAULTS,
    ) -> Work:
        # Uneven even without splits, since another rank may be passing some.
        out_counts = self._counts("output_split_sizes", output, output_splits)
        x_counts = self._counts("input_split_sizes", input, input_splits)
        call = ("alltoallv", output, input, None, None, None, out_counts, x_counts)
        return self._start("all_to_all", opts, [input], [output], call)

    def barrier(self, opts: Options = _DEFAULTS) -> Work:
        def start() -> Work:
            # As with Gloo, earlier collectives have finished by the time that a barrier has.
            earlier, timeout = list(self._unwaited.requests), seconds(opts.timeout)
            if opts.asyncOp:
                return Work(self._unwaited, [], [*earlier, self._post(("barrier",), timeout)])
            self._group.run("barrier", timeout=timeout)
            for request in earlier:
                request.wait()
            return Work(self._unwaited, [])

        return self._observe("barrier", [], [], start)

    def monitored_barrier(self, opts: Options = _DEFAULTS, wait_all_ranks: bool = False) -> None:
        """Any barrier that times out names all the ranks that are missing."""
        self.barrier(opts).wait()

    # A message has no deadline until it is waited for. torch does not say whether these calls are
    # synchronous. Most are, and their callers wait sooner than the watcher could wake, so it hears
    # of them only if a future is asked for.

    def send(self, tensors: Tensors, dest: int, tag: int = 0) -> Work:
        return self._observe("send", tensors, tensors, lambda: self._transfer("send", tensors, dest, tag))

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        return self._observe("recv", tensors, tensors, lambda: self._transfer("recv", tensors, source, tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._observe("recvAnySource", tensors, tensors, lambda: self._transfer("recv", tensors, None, tag))

    def _transfer(self, kind: str, tensors: Tensors, peer: int | None, tag: int) -> Work:
        # A sender that ends without a word looks like one that has died, and the others may still send.
        root: int | Literal["living"] = "living" if peer is None else peer
        if len(tensors) != 1:
            raise invalid("tensors", f"this call takes a list of one, not of {len(tensors)}")
        tensor = tensors[0]
        request = self._group.post(kind, tensor, tensor, None, root, tag, timeout=math.inf)
        name = f"{kind} with tag {tag}"
        return Message(self._unwaited, tensors, request, self._group, name, peer, lambda: self._timeout)


def _shapes(tensors: Tensors) -> Shapes:
    return [(tensor.shape, tensor.dtype) for tensor in tensors]


def _profile(name: str, start: Callable[[], Work]) -> Work:
    """Shows the profiler an event that lasts as long as the operation."""
    with record_function(f"muster:{name}") as event:
        work = start()
        if not work.is_completed():
            event._call_end_callbacks_on_future(work.get_future_result())
    return work
