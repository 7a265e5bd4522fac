"""A ProcessGroup that gives its callers the backend's own work, and that has the other devices' backends too."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from sys import _getframe
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch._C import _len_torch_dispatch_stack
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input
from torch.autograd import _profiler_enabled
from torch.distributed import distributed_c10d

from _muster_torch.backend import CAN_SUBCLASS, Backend
from _muster_torch.older import gloo_only, kernels, recorder
from _muster_torch.untraced import untraced
from _muster_torch.work import Work

_CPU = torch.device("cpu")
_PLAIN = (Tensor, torch.nn.Parameter)
# The code of `dist.all_reduce`, where its calls may skip the dispatcher and the program has not replaced it.
_ALL_REDUCE = getattr(inspect.unwrap(distributed_c10d.all_reduce), "__code__", None)
if CAN_SUBCLASS or _ALL_REDUCE and _ALL_REDUCE.co_filename != distributed_c10d.__file__:
    _ALL_REDUCE = None


class _Dispatch(threading.local):
    """The call that this thread has handed to torch's dispatcher."""

    is_active = False
    work: Work | None = None


_dispatch = _Dispatch()


def _is_watched() -> bool:
    """Whether something must see calls pass through the dispatcher."""
    return bool(_len_torch_dispatch_stack() or _profiler_enabled() or _allow_inflight_collective_as_graph_input())


def _are_plain(items: Sequence[Any]) -> bool:
    """Whether the dispatcher would pass the tensors among these, or in their lists, straight to a CPU backend."""
    for item in items:
        if type(item) in _PLAIN:
            if not item.is_cpu or item.is_neg():
                return False
        elif not (_are_plain(item) if type(item) is list else type(item) is int):
            return False
    return True


def _method(name: str, last: type, wants_list: bool = False) -> Callable[..., Any]:
    """A method whose full form ends with an argument of type `last`, and may have to start with a list."""
    inherited, direct = getattr(dist.ProcessGroup, name), getattr(Backend, name)

    def method(self: ProcessGroup, *args: Any, **named: Any) -> Any:
        # The dispatcher takes longer than a small operation. In 2.13 it can be skipped when nothing watches it.
        full = (*args, named["opts"]) if len(named) == 1 and "opts" in named else () if named else args
        if (
            not CAN_SUBCLASS
            and full
            and type(full[-1]) is last
            and (not wants_list or type(full[0]) is list)
            and not _is_watched()
            and _are_plain(full[:-1])
            and (len(full) > 1 or full[0].device == _CPU)
        ):
            return direct(self.backend, *full)
        with kernels.passing(args, named):
            was_active, _dispatch.is_active, _dispatch.work = _dispatch.is_active, True, None
            try:
                wrapped, work = inherited(self, *args, **named), _dispatch.work
            finally:
                _dispatch.is_active, _dispatch.work = was_active, None
        if work is None:
            return wrapped
        if _allow_inflight_collective_as_graph_input():
            # The wrapper is in the registry of `wait_tensor`, and this takes it out. It holds the work, so
            # the caller gets a twin.
            work = work.twin(after_wait=wrapped.synchronize)
        return work

    # By this name pybind11 knows that the inherited method was called from its override.
    method.__code__ = method.__code__.replace(co_name=name)
    return method


def _former_name(former: str, name: str) -> property:
    """The inherited method falls back on an override of its former name, so it must not find one."""

    def find(self: ProcessGroup) -> Any:
        return getattr(dist.ProcessGroup, former).__get__(self) if _dispatch.is_active else getattr(self, name)

    return property(find)


@untraced
class ProcessGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, backend: Backend, device: torch.device | None) -> None:
        # The constructor that takes a store cannot make a subclass.
        super().__init__(backend.rank(), backend.size())
        self.backend, self.bound_device_id, self._store = backend, device, store
        # The groups that other devices' backends came from, and the type of each device's.
        self._adopted: list[dist.ProcessGroup] = []
        self._types: Mapping[str, Any] = {}
        registered = backend
        backend.pass_on = _remember_work
        if not CAN_SUBCLASS:
            registered = kernels.stand_in(self, backend)
            backend.record = recorder.of(self, backend)
            gloo_only.admit(ProcessGroup)
        self._register_backend(_CPU, self.BackendType.CUSTOM, registered)
        self._set_default_backend(self.BackendType.CUSTOM)

    def adopt(self, other: dist.ProcessGroup, types: Mapping[str, Any]) -> None:
        """Takes the backends that another group has for other devices. As in torch, those are the default."""
        for device in other._device_types:
            self._register_backend(device, types[device.type], other._get_backend(device))
            for group in (self, other):
                group._set_default_backend(types[device.type])
        self._adopted += [other] * bool(other._device_types)
        self._types = types

    _any_allreduce = _method("allreduce", c10d.AllreduceOptions, wants_list=True)

    def allreduce(self, *args: Any, **named: Any) -> Any:
        # `dist.all_reduce` calls most often. It passes one tensor and no timeout, and needs no work if it blocks.
        try:
            is_all_reduce = _getframe(1).f_code is _ALL_REDUCE
        except ValueError:  # A thread of torch's own has no Python caller.
            is_all_reduce = False
        if is_all_reduce:
            (x,), opts = args
            if type(x) is Tensor and x.is_cpu and not (opts.asyncOp or x.is_sparse or x.is_neg() or _is_watched()):
                return self.backend.allreduce_at_once(x, opts)
        return self._any_allreduce(*args, **named)

    allreduce_coalesced = _method("allreduce_coalesced", c10d.AllreduceCoalescedOptions)
    broadcast = _method("broadcast", c10d.BroadcastOptions)
    reduce = _method("reduce", c10d.ReduceOptions)
    allgather = _method("allgather", c10d.AllgatherOptions)
    allgather_coalesced = _method("allgather_coalesced", c10d.AllgatherOptions)
    all_gather_single = _method("all_gather_single", c10d.AllgatherOptions)
    all_gather_single_coalesced = _method("all_gather_single_coalesced", c10d.AllgatherOptions)
    gather = _method("gather", c10d.GatherOptions)
    scatter = _method("scatter", c10d.ScatterOptions)
    reduce_scatter = _method("reduce_scatter", c10d.ReduceScatterOptions)
    reduce_scatter_single = _method("reduce_scatter_single", c10d.ReduceScatterOptions)
    reduce_scatter_single_coalesced = _method("reduce_scatter_single_coalesced", c10d.ReduceScatterOptions)
    alltoall = _method("alltoall", c10d.AllToAllOptions)
    all_to_all_single = _method("all_to_all_single", c10d.AllToAllOptions)
    barrier = _method("barrier", c10d.BarrierOptions)
    send = _method("send", int)
    recv = _method("recv", int)
    recv_anysource = _method("recv_anysource", int)
    if hasattr(dist.ProcessGroup, "gather_single"):
        gather_single = _method("gather_single", c10d.GatherOptions)

    _allgather_base = _former_name("_allgather_base", "all_gather_single")
    _reduce_scatter_base = _former_name("_reduce_scatter_base", "reduce_scatter_single")
    allgather_into_tensor_coalesced = _former_name("allgather_into_tensor_coalesced", "all_gather_single_coalesced")
    reduce_scatter_tensor_coalesced = _former_name("reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced")
    alltoall_base = _former_name("alltoall_base", "all_to_all_single")

    # torch's own versions of the rest ask the registered backend, which in 2.13 only stands in for ours.

    def _other_backends(self) -> list[c10d.Backend]:
        return [self._get_backend(device) for device in self._device_types if device != _CPU]

    def _get_backend(self, device: torch.device) -> Any:
        return self.backend if device.type == "cpu" else super()._get_backend(device)

    def getBackendName(self) -> str:
        return str([*self._other_backends(), self.backend][0].name())

    def get_group_store(self) -> dist.Store:
        return self._store

    def set_timeout(self, timeout: timedelta) -> None:
        for backend in [self.backend, *self._other_backends()]:
            backend.set_timeout(timeout)

    def _set_sequence_number_for_group(self) -> None:
        [*self._other_backends(), self.backend][0]._set_sequence_number_for_group()

    def _get_sequence_number_for_group(self) -> int:
        return int([*self._other_backends(), self.backend][0]._get_sequence_number_for_group())

    def abort(self) -> None:
        for backend in [self.backend, *self._other_backends()]:
            backend.abort()

    def shutdown(self) -> None:
        for backend in [self.backend, *self._other_backends()]:
            backend.shutdown()

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: c10d.Backend.Options | None = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: list[torch.device] | None = None,
    ) -> dist.ProcessGroup | None:
        devices, name = device_types or self._device_types, group_name or f"{self.group_name}:split:{ranks}"
        wanted = [other for other in self._adopted if set(other._device_types) & set(devices)]
        others = [other.split_group(ranks, timeout, opts, name, group_desc) for other in wanted]
        if self.rank() not in ranks:
            return None
        if _CPU not in devices:
            return others[0]
        backend = self.backend.subgroup(sorted(ranks), timeout or self.backend.options._timeout)
        group = ProcessGroup(dist.PrefixStore(f"{name}/", self._store), backend, self.bound_device_id)
        for other in others:
            group.adopt(other, self._types)
        group._set_group_name(name)
        group._set_group_desc(group_desc or f"{self.group_desc}:split")
        return group


def _remember_work(work: Work) -> None:
    if _dispatch.is_active:
        _dispatch.work = work


@untraced
def create(backend: Backend, helper: Mapping[str, Any], kind: type[ProcessGroup] = ProcessGroup) -> ProcessGroup:
    """The group to stand for the one that `_new_process_group_helper`, with these variables, has begun.

    That function makes no further backend once it is given a group, so it is called again for those.
    """
    group = kind(helper["prefix_store"], backend, helper["device_id"])
    names = dict(helper["backend_config"].get_device_backend_map())
    types = {device: dist.Backend.backend_type_map[name] for device, name in names.items()}
    group.adopt(helper["pg"], types)
    if rest := [f"{device}:{names[device]}" for device in list(names)[list(names).index("cpu") + 1 :]]:
        same = ["group_size", "group_rank", "global_ranks_in_group", "store", "group_name", "backend_options"]
        same += ["timeout", "device_id", "group_desc"]
        other, _ = distributed_c10d._new_process_group_helper(backend=",".join(rest), **{n: helper[n] for n in same})
        group.adopt(other, types)
        _forget(other)
    return group


def _forget(group: dist.ProcessGroup) -> None:
    """Takes a group out of torch's tables without shutting it down."""
    world = distributed_c10d._world
    for table in ("pg_map", "pg_names", "pg_backend_config", "pg_to_tag", "pg_flight_recorder_hooks"):
        getattr(world, table, {}).pop(group, None)
    for groups in world.tags_to_pg.values():
        groups[:] = [other for other in groups if other is not group]
    c10d._unregister_process_group(group.group_name)
