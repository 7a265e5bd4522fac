"""Every way to set a timeout. Rank 0 is the one that is late."""

import time
from datetime import timedelta

import muster
import pytest
import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _set_pg_timeout

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
SHORT, LONG = timedelta(seconds=0.2), timedelta(seconds=100)


def by_making(group, timeout):
    dist.all_reduce(torch.ones(1), group=dist.new_group(timeout=timeout))


def by_setting(group, timeout):
    group.set_timeout(timeout)
    dist.all_reduce(torch.ones(1), group=group)


def by_function(group, timeout):
    _set_pg_timeout(timeout, group)
    dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()


def by_call(group, timeout):
    group.allreduce(torch.ones(1), timeout=timeout).wait()


def by_barrier(group, timeout):
    dist.barrier(group, timeout=timeout)


def by_monitored_barrier(group, timeout):
    dist.monitored_barrier(group, timeout)


WAYS = [by_setting, by_function, by_call, by_barrier, by_monitored_barrier]


@pytest.mark.parametrize("way", [by_making, *WAYS])
def test_a_timeout_can_be_shorter_than_the_groups(rank, way):
    group = dist.new_group(timeout=LONG)
    dist.barrier(group)
    if rank:
        # On a busy machine the other rank may not have called yet either.
        with pytest.raises(RuntimeError, match=r"ranks? 0.* did not call"):
            way(group, SHORT)
    elif way is by_making:
        dist.new_group()
    dist.barrier()


@pytest.mark.parametrize("way", WAYS)
def test_a_timeout_can_be_longer_than_the_groups(rank, way):
    group = dist.new_group(timeout=SHORT)
    time.sleep(0.5 * (rank == 0))
    way(group, LONG)


def test_a_messages_time_runs_from_its_wait(rank):
    group, x = dist.new_group(timeout=SHORT), torch.zeros(1)
    work = dist.irecv(x, (rank - 1) % 3, group)
    time.sleep(0.5)
    assert not work.is_completed()
    dist.barrier()
    dist.isend(torch.ones(1), (rank + 1) % 3, group).wait(LONG)
    assert work.wait(LONG) and x == 1


def test_a_receive_that_timed_out_takes_no_later_message(rank):
    group = dist.new_group(timeout=SHORT)
    if rank == 1:
        with pytest.raises(muster.Timeout, match="rank 0") as failure:
            dist.recv(torch.zeros(1), 0, group)
        assert failure.value.missing == [0]
        with pytest.raises(muster.Aborted):
            dist.recv(torch.zeros(1), 0, group)
    dist.barrier()
