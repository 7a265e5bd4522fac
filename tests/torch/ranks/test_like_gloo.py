"""The same calls on a group of Gloo's and on one of Muster's, which must give the same."""

import _thread
import itertools
import pickle
import queue
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch._C import _distributed_c10d as c10d
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
CALLS = []
SPLITS = itertools.count()


def call(function):
    CALLS.append(function)
    return function


def own(*shape, dtype=torch.float32):
    """Small whole numbers, which add up alike in any order."""
    return torch.randint(1, 5, shape or (6,), generator=torch.Generator().manual_seed(dist.get_rank())).to(dtype)


def blanks(count=3, length=6):
    return [torch.zeros(length) for _ in range(count)]


def finished(work):
    work.wait()
    assert work.is_completed()


@call
def every_dtype_and_reduction(group):
    results = []
    for dtype in (torch.float64, torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int32, torch.bool):
        bitwise = [] if dtype.is_floating_point else [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
        for op in [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX, *bitwise]:
            results.append((own() - 1).to(dtype))
            dist.all_reduce(results[-1], op, group)
    dist.all_reduce(x := own(dtype=torch.complex64) * 1j, group=group)
    return [x != 0 if x.dtype == torch.bool else x for x in [*results, x]]


@call
def scalars_parameters_and_empty_tensors(group):
    tensors = [
        own()[0].clone(),
        nn.Parameter(own()),
        torch.zeros(0, 3),
        own(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
    ]
    for x in tensors:
        dist.all_reduce(x, group=group)
    return [x.detach() for x in tensors]


@call
def short_forms(group):
    a, b, c, d, mine, swapped = own(), own(), own(), own(), torch.zeros(6), torch.zeros(6)
    gathered, at_root, limit = blanks(), blanks(), timedelta(seconds=99)
    finished(group.allreduce(a, ReduceOp.MAX))
    finished(group.allreduce([b]))
    finished(group.allreduce(b, op=ReduceOp.MIN, timeout=limit))
    finished(group.broadcast(c, 1))
    finished(group.reduce(d, 2, ReduceOp.SUM))
    finished(group.allgather(gathered, own()))
    finished(group.gather(at_root if group.rank() == 0 else [], own(), 0))
    finished(group.scatter(mine, gathered if group.rank() == 1 else [], 1))
    finished(group.alltoall_base(swapped, own(), [], []))
    finished(group.barrier())
    finished(group.barrier(limit))
    return a, b, c, d * (group.rank() == 2), gathered, at_root, mine, swapped


@call
def the_backend_without_options(group):
    backend, x, y = group._get_backend(torch.device("cpu")), own(), own()
    for work in (backend.allreduce([x]), backend.broadcast([y]), backend.barrier()):
        work.wait()
    return x, y


@call
def former_names(group):
    group._allgather_base(gathered := torch.zeros(18), own()).wait()
    group._reduce_scatter_base(part := torch.zeros(2), own()).wait()
    group.allgather_into_tensor_coalesced([again := torch.zeros(18)], [own()]).wait()
    group.reduce_scatter_tensor_coalesced([other := torch.zeros(2)], [own()]).wait()
    return gathered, part, again, other


@call
def several_tensors_to_a_rank(group):
    summed, sent, gathered = [own(), own() * 2], [own(), own() * 2], [blanks(6), blanks(6)]
    group.allreduce(summed).wait()
    options = dist.BroadcastOptions()
    options.rootRank, options.rootTensor = 2, 1
    group.broadcast(sent, options).wait()
    group.allgather(gathered, [own(), own() * 2]).wait()
    return summed, sent, gathered


@call
def aliased_outputs(group):
    x, y, flat = torch.zeros(6), own(), torch.zeros(10)
    dist.all_gather([x] * 3, own(), group)
    dist.all_gather([y] * 3, y, group, async_op=True).wait()
    dist.all_gather([flat[:6], flat[2:8], flat[4:]], own(), group)
    dist.gather(own(), [z := torch.zeros(6)] * 3 if group.rank() == 0 else (z := None), group=group, group_dst=0)
    return x, y, flat, z


@call
def results_of_functional_collectives_as_arguments(group):
    whole, part = functional.all_reduce(own(), "sum", group), functional.all_reduce(own(), "max", group)[2:]
    dist.all_reduce(whole, group=group)
    dist.all_reduce(part, group=group, async_op=True).wait()
    dist.all_gather(gathered := blanks(), functional.broadcast(own(), 1, group), group)
    return whole + 0, part + 0, gathered


@call
def functional_operators(group):
    operators, name = torch.ops._c10d_functional, group.group_name
    results = [operators.all_gather_into_tensor_out(own(), 3, name, out=torch.zeros(18))]
    results += operators.all_reduce_coalesced([own(), own(2)], "sum", name)
    results += operators.all_gather_into_tensor_coalesced([own(), own(2)], 3, name)
    results += operators.reduce_scatter_tensor_coalesced([own(), own(3)], "sum", 3, name)
    results += [operators.all_to_all_single(own(), [2] * 3, [2] * 3, name), operators.all_reduce_(own(), "min", name)]
    return list(map(operators.wait_tensor, results))


@call
def gradient_through_a_functional_collective(group):
    x = own().requires_grad_()
    (functional.all_to_all_single_autograd(x, None, None, group) * own()).sum().backward()
    return x.grad + 0


@call
def wait_tensor_after_an_asynchronous_call(group):
    with functional.allow_inflight_collective_as_graph_input_ctx():
        dist.all_reduce(x := own(1 << 18), group=group, async_op=True)
        held, seen = c10d._get_work_registry_size(), torch.ops._c10d_functional.wait_tensor(x).clone()
        dist.all_reduce(own(), group=group, async_op=True).wait()
        return seen, held, c10d._get_work_registry_size()


@call
def meta_tensors(group):
    dist.all_reduce(x := torch.ones(3, device="meta"), group=group)
    dist.broadcast(x, 0, group)
    return x.shape


@call
def a_lazily_negated_input(group):
    dist.all_gather(gathered := blanks(), own()._neg_view(), group)
    return gathered


@call
def coalescing(group):
    with dist._coalescing_manager(group, async_ops=True) as manager:
        for x in (tensors := [own(), own(2)]):
            dist.all_reduce(x, group=group)
    manager.wait()
    return tensors


@call
def sparse_sum(group):
    work = dist.all_reduce((own(4, 2) * (own(4, 1) > 2)).to_sparse(1), group=group, async_op=True)
    return work.get_future().wait()[0].to_dense()


@call
def messages(group):
    rank, x, y = group.rank(), torch.zeros(6), torch.zeros(6)
    sends = [dist.isend(own(), group=group, group_dst=(rank + 1) % 3, tag=tag) for tag in (4, 5)]
    source = dist.recv(x, group=group, tag=4)
    dist.recv(y, group=group, group_src=(rank - 1) % 3, tag=5)
    for work in sends:
        work.wait()
    return source, x, y


@call
def sequence_numbers(group):
    before = group._get_sequence_number_for_group()
    dist.all_reduce(own(), group=group)
    dist.barrier(group)
    return group._get_sequence_number_for_group() - before


@call
def settings(group):
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=98), group)
    dist.monitored_barrier(group, timedelta(seconds=97))
    backend = group._get_backend(torch.device("cpu"))
    group.get_group_store().set("key", "value")
    return backend.options._timeout.seconds, backend.rank(), backend.size(), torch.device("cpu") in group._device_types


@call
def a_split(group):
    """Gloo's parts of one group share their keys in the store, so it can hang if a group has a second part."""
    name = f"split {next(SPLITS)}"
    if group.rank() == 1:
        return []
    part = group.split_group([0, 2], group_name=name)
    part.allreduce(x := own()).wait()
    part.shutdown()
    return x, part.rank(), part.size()


@call
def dispatch_modes(group):
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.extend([str(operator)] * (operator.namespace == "c10d"))
            return operator(*args, **kwargs or {})

    x, parts, swapped = own(), blanks(), torch.zeros(6)
    with Watching():
        dist.all_reduce(x, group=group)
        finished(dist.all_gather(parts, x, group, async_op=True))
        dist.all_to_all_single(swapped, x, group=group)
        dist.reduce_scatter(x, parts, group=group)
        dist.barrier(group)
    return x, parts, swapped, list(pickle.dumps(seen))


@call
def profiler(group):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        dist.all_reduce(own(), group=group)
        dist.broadcast(own(), 0, group, async_op=True).wait()
    names = [event.name.replace(f"{dist.get_backend(group)}:", "backend:") for event in profile.events()]
    return [names.count(name) for name in ("c10d::allreduce_", "backend:all_reduce", "backend:broadcast")]


@call
def flight_recorder(group):
    dist.all_reduce(own(7, 11), group=group)
    backend = dist.get_backend(group)
    named = {"backend": backend} if "backend" in (c10d._dump_fr_trace.__doc__ or "") else {}
    entries = pickle.loads(c10d._dump_fr_trace(**named))["entries"]
    last = [entry for entry in entries if entry["process_group"][0] == group.group_name][-1]
    assert (last["profiling_name"], last["input_dtypes"]) == (f"{backend}:all_reduce", ["Float"])
    return last["input_sizes"], last["output_sizes"], last["is_p2p"]


@call
def work_for_callers_other_than_all_reduce(group):
    blocking, results, works = c10d.AllreduceOptions(), blanks(2), queue.SimpleQueue()
    blocking.asyncOp = False
    finished(group.allreduce([results[0].copy_(own())], blocking))
    # As on the autograd engine's threads, no Python frame lies above the call.
    calls = map(works.put, map(group.allreduce, [[results[1].copy_(own())]], [blocking]))
    _thread.start_new_thread(list, (calls,))
    finished(works.get(timeout=30))
    return results


@call
def communication_hooks(group):
    gradients = []
    for hook in [*dist.BuiltinCommHookType.__members__.values(), default_hooks.allreduce_hook]:
        torch.manual_seed(0)
        model = DistributedDataParallel(nn.Linear(6, 2), process_group=group)
        model.register_comm_hook(group, hook) if callable(hook) else model._register_builtin_comm_hook(hook)
        model(own() * 3).sum().backward()
        gradients.append(model.module.weight.grad)
    return gradients


@pytest.fixture(scope="module")
def groups():
    made = [dist.new_group(backend="gloo"), dist.new_group(backend="muster")]
    made += [dist.new_group(backend=name) for name in ("cpu:muster,cuda:gloo", "cuda:gloo,cpu:muster")]
    yield made
    dist.barrier()
    for group in made:
        dist.destroy_process_group(group)


@pytest.mark.parametrize("function", CALLS, ids=lambda function: function.__name__)
def test_muster_gives_what_gloo_gives(groups, function):
    expected = function(groups[0])
    assert_close(function(groups[1]), expected, atol=0, rtol=0)


@pytest.mark.parametrize("which", [2, 3])
def test_muster_serves_one_device_among_several(groups, which):
    group = groups[which]
    assert group._get_backend(torch.device("cpu")).name() == "muster"
    other = group._get_backend(torch.device("cuda"))
    other.allreduce(x := torch.ones(1)).wait()
    assert (other.name(), x) == ("gloo", 3)
    for function in (short_forms, messages, functional_operators):
        assert_close(function(group), function(groups[0]))
    assert_close(a_split(group), a_split(groups[1]))
