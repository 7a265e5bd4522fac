"""Forming, failing and closing groups."""

import os
import pickle

import muster
import numpy as np
import pytest


def test_a_split_orders_by_key_and_leaves_out_ranks_with_no_color(world):
    group = world.split(None if world.rank == 1 else 7, key=-world.rank)
    if world.rank == 1:
        assert group is None
    else:
        assert (group.size, group.world_ranks) == (2, [2, 0])
        assert group.allgather_object(world.rank) == [2, 0]


@pytest.mark.parametrize("mistake", [(-1, 0), (0, "first")])
def test_a_split_that_one_rank_alone_had_refused_fails_the_next(world, mistake):
    if world.rank == 0:
        with pytest.raises(muster.InvalidArgument):
            world.split(*mistake)
    with pytest.raises(muster.Mismatch, match="refused"):
        world.split(0)


def test_only_members_form_a_subgroup(world):
    if world.rank == 0:
        with pytest.raises(muster.InvalidArgument, match="not listed"):
            world.subgroup([2, 1])
        return
    with world.subgroup([2, 1]) as group:
        assert (group.rank, group.nodes) == (2 - world.rank, world.nodes[:0:-1])
        assert group.broadcast_object(world.rank) == 2


def test_a_duplicate_has_an_order_of_its_own(world):
    pairs = [(world, np.ones(3)), (world.duplicate(), np.ones(5))]
    for request in [group.iallreduce(x) for group, x in (pairs[::-1] if world.rank else pairs)]:
        request.wait()
    assert [x.sum() for _, x in pairs] == [9, 15]


def test_a_closed_group_refuses_calls_but_finishes_what_was_posted(world):
    x = np.ones(3)
    with world:
        request = world.iallreduce(x)
    request.wait()
    assert x.sum() == 9
    world.close()
    with pytest.raises(muster.InvalidArgument, match="closed"):
        world.barrier()


def test_a_mismatch_is_raised_on_every_rank(world):
    with pytest.raises(muster.Mismatch) as failure:
        world.allreduce(np.ones(4 if world.rank else 5))
    assert type(pickle.loads(pickle.dumps(failure.value))) is muster.Mismatch


def test_an_abort_fails_the_other_ranks(world):
    if world.rank == 2:
        world.abort()
    with pytest.raises(muster.Aborted):
        world.barrier()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_refused_and_harms_nothing(world):
    if (child := os.fork()) == 0:
        try:
            world.barrier()
        except muster.InvalidArgument:
            world.close()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    world.barrier()
