"""torch.distributed's calls, against what each rank can work out alone."""

import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def everyones(*shape, dtype=torch.float32):
    return torch.randint(1, 5, (3, *shape), generator=torch.Generator().manual_seed(1)).to(dtype)


@pytest.fixture(params=["sync", "async"])
def call(request):
    if request.param == "sync":
        return lambda function, *args, **options: function(*args, **options)
    return lambda function, *args, **options: function(*args, **options, async_op=True).wait()


@pytest.fixture(params=["contiguous", "strided"])
def place(request):
    if request.param == "contiguous":
        return torch.clone
    return lambda tensor: torch.stack([tensor, tensor], -1)[..., 1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.uint8])
def test_every_reduction_is_known(rank, call, dtype):
    given = everyones(33, dtype=dtype)
    a, b, c = given
    cases = [(ReduceOp.SUM, a + b + c), (ReduceOp.PRODUCT, a * b * c)]
    cases += [(ReduceOp.MIN, given.amin(0)), (ReduceOp.MAX, given.amax(0))]
    if dtype.is_floating_point:
        cases += [(ReduceOp.AVG, (a + b + c) / 3)]
    else:
        cases += [(ReduceOp.BAND, a & b & c), (ReduceOp.BOR, a | b | c), (ReduceOp.BXOR, a ^ b ^ c)]
    for op, expected in cases:
        x = given[rank].clone()
        call(dist.all_reduce, x, op)
        assert_close(x, expected)


@pytest.mark.parametrize("width", [0, 4, 50_001])
def test_collectives_of_single_tensors(rank, call, place, width):
    given = everyones(3, width)
    for function, args, expected in [
        (dist.all_reduce, [], given.sum(0)),
        (dist.broadcast, [1], given[1]),
        (dist.reduce, [2], given.sum(0) if rank == 2 else given[rank]),
    ]:
        x = place(given[rank])
        call(function, x, *args)
        assert_close(x, expected)
    for function, expected in [
        (dist.all_gather_into_tensor, given),
        (dist.reduce_scatter_tensor, given.sum(0)[rank]),
        (dist.all_to_all_single, given[:, rank]),
    ]:
        out = place(torch.zeros_like(expected))
        call(function, out, place(given[rank]))
        assert_close(out, expected)


@pytest.mark.parametrize("width", [0, 4, 50_001])
def test_collectives_of_lists(rank, call, place, width):
    given = everyones(3, width)
    mine = [place(row) for row in given[rank]]

    def blank():
        return [place(torch.zeros(width)) for _ in range(3)]

    call(dist.all_gather, out := blank(), mine[0])
    assert_close(torch.stack(out), given[:, 0])
    call(dist.all_to_all, out := blank(), mine)
    assert_close(torch.stack(out), given[:, rank])
    call(dist.reduce_scatter, out := blank()[0], mine)
    assert_close(out, given.sum(0)[rank])
    call(dist.scatter, out := blank()[0], mine if rank == 1 else None, src=1)
    assert_close(out, given[1, rank])
    call(dist.gather, mine[2], out := blank() if rank == 2 else None, dst=2)
    assert rank != 2 or torch.equal(torch.stack(out), given[:, 2])


def test_an_input_may_lie_inside_the_output(rank, call):
    given, out = everyones(1000), torch.zeros(3, 1000)
    for function, outputs in [(dist.all_gather_into_tensor, out), (dist.all_gather, list(out))]:
        out.zero_()[rank] = given[rank]
        call(function, outputs, out[rank])
        assert_close(out, given)
    call(dist.reduce_scatter_tensor, out[rank], out)
    assert_close(out[rank], 3 * given[rank])


def test_an_uneven_all_to_all_may_have_zero_splits(rank, call):
    # Rank i sends i * j rows of 10i + j to rank j, so rank 0 has none either way.
    peers = torch.arange(3)

    def rows(values):
        return values.repeat_interleave(rank * peers)[:, None].repeat(1, 2)

    splits, out = (rank * peers).tolist(), torch.zeros(3 * rank, 2, dtype=torch.int64)
    call(dist.all_to_all_single, out, rows(10 * rank + peers), splits, splits)
    assert_close(out, rows(10 * peers + rank))


def test_coalesced_calls(rank, call):
    given = everyones(3)
    tensors = [given[rank].clone(), given[rank, :2].clone()]
    out = [[torch.zeros(3), torch.zeros(2)] for _ in range(3)]
    call(dist.all_gather_coalesced, out, tensors)
    assert_close(out, [[row, row[:2]] for row in given])
    call(dist.all_reduce_coalesced, tensors)
    assert_close(tensors, [given.sum(0), given.sum(0)[:2]])


def test_functional_collectives(rank):
    given, world = everyones(3, 2), dist.group.WORLD
    assert_close(functional.all_reduce(given[rank], "avg", world).wait(), given.mean(0))
    assert_close(functional.all_gather_tensor(given[rank], 0, world).wait(), given.flatten(0, 1))
    assert_close(functional.reduce_scatter_tensor(given[rank], "sum", 0, world).wait()[0], given.sum(0)[rank])
    assert_close(functional.all_to_all_single(given[rank], None, None, world).wait(), given[:, rank])


def test_sparse_tensors_are_summed(rank, call):
    given = everyones(5, 2) * (everyones(5, 1) > 2) * torch.arange(3)[:, None, None]
    x = given[rank].to_sparse(1)
    call(dist.all_reduce, x)
    assert_close(x.to_dense(), given.sum(0))


def test_object_collectives(rank):
    dist.all_gather_object(gathered := [None] * 3, "x" * rank)
    assert gathered == ["", "x", "xx"]
    dist.broadcast_object_list(objects := [{"from": rank}, rank], src=2)
    assert objects == [{"from": 2}, 2]
    dist.scatter_object_list(mine := [None], gathered, src=0)
    dist.gather_object(mine[0], back := [None] * 3 if rank == 1 else None, dst=1)
    assert mine == ["x" * rank] and back == (gathered if rank == 1 else None)


def test_sends_may_all_precede_their_receives(rank):
    given, ahead, behind = everyones(2, 300_000), (rank + 1) % 3, (rank - 1) % 3
    sends = [dist.isend(given[rank, tag], ahead, tag=tag) for tag in range(2)]
    out = torch.zeros(2, 300_000)
    for tag in (1, 0):
        assert dist.recv(out[tag], behind, tag=tag) == behind
    for work in sends:
        work.wait()
    assert_close(out, given[behind])
    batch = [dist.P2POp(dist.isend, given[rank], behind), dist.P2POp(dist.irecv, out, ahead)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    assert_close(out, given[ahead])


def test_a_receive_from_any_source_says_which(rank):
    x = torch.tensor([rank])
    if rank:
        dist.send(x, 0)
    else:
        assert sorted((dist.recv(x), x.item()) for _ in range(2)) == [(1, 1), (2, 2)]


def test_a_future_holds_the_outputs_and_needs_no_wait(rank):
    x = torch.ones(4)
    time.sleep(0.05 * rank)
    future = dist.all_reduce(x, async_op=True).get_future()
    while not future.done():
        time.sleep(0.001)
    assert future.value()[0] is x and x.tolist() == [3] * 4


def test_a_callback_may_wait_for_another_collective(rank):
    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    time.sleep(0.05 * rank)
    assert dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).wait() == 9


def test_a_barrier_finishes_work_that_nobody_waits_for():
    tensors = [torch.ones(100_000) for _ in range(5)]
    for x in tensors:
        dist.all_reduce(x, async_op=True)
    dist.barrier()
    assert [x[-1] for x in tensors] == [3] * 5


def test_unfinished_work_holds_up_no_other_group_and_no_message(rank):
    groups, tensors = [dist.new_group(), dist.new_group()], [torch.ones(300_000), torch.ones(300_000)]
    # Each rank but the first starts only after the one before it has made its calls, and in the other order.
    if rank:
        dist.recv(torch.zeros(1), rank - 1, group=groups[0])
    order = [0, 1] if rank % 2 else [1, 0]
    works = [dist.all_reduce(tensors[index], group=groups[index], async_op=True) for index in order]
    if rank < 2:
        assert not any(work.is_completed() for work in works)
        dist.send(torch.zeros(1), rank + 1, group=groups[0])
    for work in works:
        work.wait()
    assert_close(tensors, [torch.full((300_000,), 3.0)] * 2)


def test_a_synchronous_call_keeps_its_place_behind_unfinished_work(rank):
    time.sleep(0.02 * rank)
    tensors = [torch.full((100_000,), number) for number in range(20)]
    works = [dist.all_reduce(x, async_op=number % 5 != 4) for number, x in enumerate(tensors)]
    for work in filter(None, works):
        work.wait()
    assert [x[-1] for x in tensors] == [3 * number for number in range(20)]


def test_a_wait_can_be_limited(rank):
    x = torch.zeros(1)
    work = dist.irecv(x, (rank - 1) % 3)
    with pytest.raises(RuntimeError, match="not finished"):
        work.wait(timedelta(milliseconds=10))
    assert not work.is_completed()
    dist.barrier()
    dist.send(torch.ones(1), (rank + 1) % 3)
    assert work.wait() and work.is_completed() and x == 1


@pytest.mark.parametrize("seconds", [120, 99])
def test_a_new_group_needs_its_members_alone(rank, seconds):
    # Rank 1 makes its call only after the members have used the group.
    if rank == 1:
        dist.barrier()
    group = dist.new_group([0, 2], timeout=timedelta(seconds=seconds))
    if rank != 1:
        dist.broadcast(x := torch.tensor([rank]), src=2, group=group)
        assert (x, group.rank(), group.size()) == (2, rank // 2, 2)
        dist.destroy_process_group(group)
        dist.barrier()


def test_a_group_splits_into_several_parts(rank):
    ranks = [1] if rank == 1 else [0, 2]
    part = dist.group.WORLD.split_group(ranks, group_name=f"part {ranks}")
    part.allreduce(x := torch.tensor([rank + 1])).wait()
    assert (x, part.rank(), part.size()) == (sum(ranks) + len(ranks), rank // 2, len(ranks))
    part.shutdown()


def test_premul_sum_scales_each_term(rank, call):
    given, factors = everyones(3, 2), torch.tensor([0.5, 2, 4])
    op, expected = dist._make_nccl_premul_sum(factors[rank].item()), (given * factors[:, None, None]).sum(0)
    call(dist.all_reduce, x := given[rank].clone(), op)
    assert_close(x, expected)
    call(dist.reduce_scatter_tensor, out := torch.zeros(1, 2), x := given[rank].clone(), op)
    assert_close((out[0], x), (expected[rank], given[rank]))
    dist.group.WORLD.allreduce(x, dist._make_nccl_premul_sum(factors[rank : rank + 1])).wait()
    assert_close(x, expected)


def test_a_failure_reaches_the_work_and_its_future(rank):
    work = dist.all_reduce(torch.ones(2 + rank), group=dist.new_group(), async_op=True)
    for wait in (work.get_future().wait, work.wait):
        with pytest.raises(RuntimeError, match="allreduce"):
            wait()
    assert work.is_completed()


def test_a_collective_that_one_rank_alone_had_refused_fails_the_next(rank):
    group = dist.new_group()
    if rank == 0:
        with pytest.raises(ValueError, match="input_split_sizes"):
            dist.all_to_all_single(torch.ones(3), torch.ones(4), group=group)
    with pytest.raises(RuntimeError, match="refused"):
        dist.all_to_all_single(torch.ones(3), torch.ones(3), group=group)


def test_a_mistake_is_refused():
    with pytest.raises(ValueError, match="2 inputs are given, and 1 outputs"):
        dist.all_gather_coalesced([[torch.ones(1)] for _ in range(3)], [torch.ones(1), torch.ones(1)])
    with pytest.raises(ValueError, match="PREMUL_SUM needs floats"):
        dist.all_reduce(torch.tensor([1]), dist._make_nccl_premul_sum(2.0))
    with pytest.raises(ValueError, match="input_split_sizes"):
        dist.all_to_all_single(torch.ones(3), torch.ones(4))
    with pytest.raises(ValueError, match="root"):
        dist.broadcast(torch.ones(1), group_src=3, async_op=True)
    with pytest.raises(ValueError, match="2 buffers"):
        dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))
