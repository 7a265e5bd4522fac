"""Kernels for c10d's operators, which in 2.13 can reach a Python backend only if they are Python too.

They are added when the first of Muster's groups is made, as the last step before the devices' own kernels,
so that dispatch modes and tensor subclasses come first. They pass other groups' and devices' calls on.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch._C import DispatchKey
from torch._C import _distributed_c10d as c10d

from _muster_torch.backend import Backend
from _muster_torch.untraced import untraced
from _muster_torch.work import Work

# The backend's method for each operator.
_METHODS = {
    "allreduce_": "allreduce",
    "allreduce_coalesced_": "allreduce_coalesced",
    "broadcast_": "broadcast",
    "reduce_": "reduce",
    "allgather_": "allgather",
    "allgather_coalesced_": "allgather_coalesced",
    "_allgather_base_": "all_gather_single",
    "allgather_into_tensor_coalesced_": "all_gather_single_coalesced",
    "gather_": "gather",
    "scatter_": "scatter",
    "reduce_scatter_": "reduce_scatter",
    "_reduce_scatter_base_": "reduce_scatter_single",
    "reduce_scatter_tensor_coalesced_": "reduce_scatter_single_coalesced",
    "alltoall_": "alltoall",
    "alltoall_base_": "all_to_all_single",
    "barrier": "barrier",
    "monitored_barrier_": "monitored_barrier",
    "send": "send",
    "recv_": "recv",
    "recv_any_source_": "recv_anysource",
}
# The arguments after the group that a method takes as they are, before any options.
_PASSED = ("output_split_sizes", "input_split_sizes", "dst", "src", "tag")
_DEVICE_KEYS = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)

_backends: weakref.WeakKeyDictionary[dist.ProcessGroup, Backend] = weakref.WeakKeyDictionary()


class _Passed(threading.local):
    arguments: Sequence[Any] = ()


_passed = _Passed()


@contextlib.contextmanager
def passing(args: Sequence[Any], named: Mapping[str, Any]) -> Iterator[None]:
    """Keeps a call's arguments for its kernel, to which the dispatcher does not give the factor of a PREMUL_SUM."""
    outer, _passed.arguments = _passed.arguments, [*args, *named.values()]
    try:
        yield
    finally:
        _passed.arguments = outer


def _reduce_op(boxed: Any) -> dist.ReduceOp:
    kind = dist.ReduceOp.RedOpType(boxed.op())
    if kind != dist.ReduceOp.PREMUL_SUM:
        return dist.ReduceOp(kind)
    for argument in _passed.arguments:
        if type(op := getattr(argument, "reduceOp", argument)) is dist.ReduceOp:
            return op
    raise dist.DistBackendError("before PyTorch 2.14, PREMUL_SUM works only through a ProcessGroup's methods")


class _Wrapper(dist.ProcessGroup):
    """A Python work dies with its last Python reference, unless it is wrapped as the result of such an override."""

    def __init__(self, work: Work) -> None:
        super().__init__(0, 1)
        self._work = work

    def barrier(self, opts: object) -> Work:
        return self._work


def _kernel(operator: Any, method: str) -> Callable[..., Any]:
    schema = operator._schema
    names = [argument.name for argument in schema.arguments]
    defaults = {argument.name: argument.default_value for argument in schema.arguments}
    at = names.index("process_group")

    @untraced
    def kernel(keys: Any, *args: Any) -> Any:
        keys &= _DEVICE_KEYS
        is_on_cpu = keys.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.SparseCPU)
        backend = _backends.get(dist.ProcessGroup.unbox(args[at])) if is_on_cpu else None
        if backend is None:
            return operator.redispatch(keys, *args)
        given = defaults | dict(zip(names, args, strict=False))
        # A barrier's tensor only chooses the device.
        taken = [*(() if "barrier" in method else args[:at]), *(given[name] for name in names if name in _PASSED)]
        if "tag" not in given:
            opts = SimpleNamespace(
                asyncOp=given.get("async_op", False),
                timeout=timedelta(milliseconds=given.get("timeout", -1)),
                rootRank=given.get("root_rank"),
                rootTensor=given.get("root_tensor"),
                reduceOp=_reduce_op(given["reduce_op"]) if "reduce_op" in given else None,
            )
            taken.append(opts)
        work = getattr(backend, method)(*taken)
        if work is None:
            return None
        boxed = dist.ProcessGroup.barrier(_Wrapper(work), c10d.BarrierOptions()).boxed()
        return (args[0], boxed) if len(schema.returns) == 2 else boxed

    return kernel


@functools.cache
def _install() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    for name, method in _METHODS.items():
        library.impl(name, _kernel(getattr(torch.ops.c10d, name).default, method), "BackendSelect", with_keyset=True)
    return library


def stand_in(group: dist.ProcessGroup, backend: Backend) -> c10d.Backend:
    """Sends the group's operators to `backend`. Gives a C++ backend that holds its name, and refuses any call."""
    _install()
    _backends[group] = backend
    options = c10d.FakeProcessGroup.Options()
    options.error_on_collective = True
    return c10d.FakeProcessGroup._create_internal(backend.rank(), backend.size(), options)
