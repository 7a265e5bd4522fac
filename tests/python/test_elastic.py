"""Jobs that lose ranks and take in newcomers."""

from harness import python

MEMBER = """
    import os, muster, pytest

    world = muster.init(job="fit")
    assert world.agree(1) is True and world.agree(world.rank != 1) is False
    assert world.grow(at_least=0) is world
    with pytest.raises(muster.InvalidArgument, match="at_least"):
        world.grow(-1)
    if world.rank == 0:
        os._exit(0)
    with pytest.raises(muster.RankFailed):
        world.grow()
    assert world.agree(True)
    world = world.shrink()
    rank = world.rank
    print("shrunk")
    world = world.grow(at_least=2)
    assert (world.rank, world.size) == (rank, 4)
    assert world.allgather_object(world.broadcast_object("model")) == ["model"] * 4
"""

NEWCOMER = """
    import muster

    world = muster.init({})
    assert world.rank >= 2
    assert world.allgather_object(world.broadcast_object()) == ["model"] * 4
"""


def test_survivors_agree_shrink_and_hand_newcomers_the_model(machine):
    daemons = [machine.daemon() for _ in range(3)]
    ranks = machine.job([python(MEMBER)] * 3, daemons[:2])
    ranks[1].expect("shrunk")
    place = {"MUSTER_SOCKET": daemons[2].socket, "MUSTER_RENDEZVOUS": daemons[0].address}
    ranks.append(machine.start(python(NEWCOMER.format("")), MUSTER_NEWCOMER=1, MUSTER_JOB="fit", **place))
    ranks.append(machine.start(python(NEWCOMER.format("job='fit', newcomer=True")), **place))
    for rank in ranks:
        rank.finish()
