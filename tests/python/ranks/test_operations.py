"""Every operation, against NumPy."""

import muster
import numpy as np
import pytest
from numpy.testing import assert_array_equal

COUNTS = [3, 0, 5]
STARTS = [0, 3, 3]


def data(rank, count, dtype="i8"):
    return np.random.default_rng([rank, count]).integers(0, 5, count).astype(dtype)


def everyones(count, dtype="i8"):
    return np.stack([data(rank, count, dtype) for rank in range(3)])


@pytest.fixture(params=["ordinary", "strided", "arena"])
def place(request, world):
    """Copies an array to each kind of memory."""

    def place(array):
        if request.param == "ordinary":
            return array.copy()
        count, dtype = len(array), array.dtype
        placed = world.empty(count, dtype) if request.param == "arena" else np.zeros(2 * count, dtype)[::-2]
        placed[:] = array
        return placed

    return place


@pytest.mark.parametrize("count", [0, 5, 200_003])
def test_the_even_operations_give_what_numpy_does(world, call, place, count):
    rank, given, long = world.rank, everyones(count), everyones(3 * count)
    blocks = long.reshape(3, 3, count)
    call("barrier")

    for name, options, expected in [
        ("broadcast", {"root": 1}, given[1]),
        ("reduce", {"root": 2}, given.sum(0) if rank == 2 else given[rank]),
        ("allreduce", {}, given.sum(0)),
        ("scan", {"op": "max"}, given[: rank + 1].max(0)),
        ("exscan", {}, given[:rank].sum(0) if rank else given[0]),
    ]:
        x = place(given[rank])
        assert call(name, x, **options) is None
        assert_array_equal(x, expected, name)

    for name, mine, expected in [
        ("allgather", given[rank], given.ravel()),
        ("reduce_scatter", long[rank], blocks.sum(0)[rank]),
        ("alltoall", long[rank], blocks[:, rank].ravel()),
    ]:
        out, x = place(np.full_like(expected, -1)), place(mine)
        call(name, out, x)
        assert_array_equal(out, expected, name)
        assert_array_equal(x, mine, name)

    out = place(np.full(3 * count, -1)) if rank == 1 else None
    call("gather", out, place(given[rank]), root=1)
    back = place(np.full(count, -1))
    call("scatter", back, out, root=1)
    assert_array_equal(back, given[rank])
    assert rank != 1 or np.array_equal(out, given.ravel())


def test_the_uneven_operations_give_what_numpy_does(world, call, place):
    rank, whole = world.rank, data(9, 8)
    own = slice(STARTS[rank], STARTS[rank] + COUNTS[rank])

    out = place(np.full(9, -1))
    call("allgatherv", out, COUNTS, place(whole[own]))
    assert_array_equal(out, [*whole, -1])

    out, counts = (place(np.full(8, -1)), np.array(COUNTS)) if rank == 2 else (None, None)
    call("gatherv", out, counts, place(whole[own]), root=2)
    back = place(np.full(COUNTS[rank], -1))
    call("scatterv", back, out, counts, root=2)
    assert_array_equal(back, whole[own])
    assert rank != 2 or np.array_equal(out, whole)

    call("reduce_scatterv", back, place(data(rank, 8)), COUNTS)
    assert_array_equal(back, everyones(8).sum(0)[own])

    # Rank i sends 2i + j copies of 10i + j to rank j.
    peers = np.arange(3)
    out = place(np.full((2 * peers + rank).sum(), -1))
    call("alltoallv", out, 2 * peers + rank, place(np.repeat(10 * rank + peers, 2 * rank + peers)), 2 * rank + peers)
    assert_array_equal(out, np.repeat(10 * peers + rank, 2 * peers + rank))


def test_a_reduction_can_leave_its_input_alone(world, call):
    x, out = data(world.rank, 7), np.zeros(7, "i8")
    x.flags.writeable = False
    call("allreduce", x, out=out)
    assert_array_equal(out, everyones(7).sum(0))


def test_an_input_may_be_its_own_block_of_the_output(world, call):
    out = np.zeros((3, 1000), "i8")
    out[world.rank] = data(world.rank, 1000)
    call("allgather", out, out[world.rank])
    assert_array_equal(out, everyones(1000))


@pytest.mark.parametrize("dtype", "i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16 longlong".split())
def test_every_dtype_is_known(world, dtype):
    # Negative values tell signed types from unsigned, and a product tells complex from real.
    given = (everyones(33) - 2).astype(dtype) * (1 + 1j if dtype[0] == "c" else 1)
    for op in ["sum", "prod"] + ["max"] * (dtype[0] != "c"):
        x = given[world.rank].copy()
        world.allreduce(x, op)
        assert_array_equal(x, getattr(given, op)(0).astype(dtype))


@pytest.mark.parametrize(
    ("op", "dtype", "combine"),
    [
        ("min", "f4", np.minimum.reduce),
        ("avg", "f8", lambda given: given.sum(0) / 3),
        ("land", "?", np.logical_and.reduce),
        ("lor", "i4", np.logical_or.reduce),
        ("lxor", "?", np.logical_xor.reduce),
        ("band", "u1", np.bitwise_and.reduce),
        ("bor", "i2", np.bitwise_or.reduce),
        ("bxor", "i8", np.bitwise_xor.reduce),
    ],
)
def test_every_reduction_is_known(world, op, dtype, combine):
    x = data(world.rank, 50, dtype)
    world.allreduce(x, op=op)
    assert_array_equal(x, combine(everyones(50, dtype)))


@pytest.mark.parametrize("dtype", ["i1", "f4", "f8"])
@pytest.mark.parametrize("which", ["min", "max"])
def test_minloc_and_maxloc_take_records(world, call, dtype, which):
    x = np.zeros(20, np.dtype([("value", dtype), ("index", "i8")], align=True))
    x["value"], x["index"] = data(world.rank, 20), world.rank
    call("allreduce", x, f"{which}loc")
    assert_array_equal(x["value"], getattr(everyones(20), which)(0))
    assert_array_equal(x["index"], getattr(everyones(20), f"arg{which}")(0))


def test_a_receive_reports_source_tag_and_count(world, call, place):
    if world.rank:
        call("send", place(data(world.rank, world.rank)), dest=0, tag=10 + world.rank)
        call("send", b"again", dest=0)
        return
    for source, wanted in [(2, {"tag": 12}), (1, {"source": 1})]:
        x = place(np.full(4, -1))
        assert call("recv", x, **wanted) == muster.Received(source, 10 + source, source)
        assert_array_equal(x, [*data(source, source), *[-1] * (4 - source)])
    assert sorted(call("recv", bytearray(9)) for _ in range(2)) == [(1, 0, 5), (2, 0, 5)]


def test_objects_travel_as_pickles(world):
    assert world.broadcast_object({"from": world.rank}, root=2) == {"from": 2}
    assert world.allgather_object("x" * 100_000 * world.rank) == ["", "x" * 100_000, "x" * 200_000]


def test_an_unpicklable_object_fails_on_every_rank_and_spares_the_group(world):
    for share in (world.broadcast_object, world.allgather_object):
        with pytest.raises(muster.InvalidArgument, match="cannot be pickled"):
            share((lambda: 0) if world.rank == 0 else None)
    assert world.allgather_object(world.rank) == [0, 1, 2]


@pytest.mark.parametrize("compress", ["bf16", "int8"])
def test_compressed_sums_are_close_and_exact_on_one_node(world, call, place, compress):
    terms = everyones(999, "f4") + np.float32(0.3)
    everywhere, at_root, own = place(terms[world.rank]), place(terms[world.rank]), place(np.zeros(333, "f4"))
    call("allreduce", everywhere, compress=compress)
    call("reduce", at_root, root=1, compress=compress)
    call("reduce_scatter", own, terms[world.rank], compress=compress)
    sums = terms.sum(0)
    for found, exact in [(everywhere, sums), (own, sums.reshape(3, -1)[world.rank]), (at_root, sums)][
        : 2 + world.rank % 2
    ]:
        error = np.abs(found - exact).max()
        assert error == 0 if len(set(world.nodes)) == 1 else 1e-4 < error <= 3 * 4.3 / 125
    for x, name in [(np.ones(3), compress), (np.ones(3, "f4"), "fp8"), (np.ones(3, "f4"), True)]:
        with pytest.raises(muster.InvalidArgument, match="compress"):
            call("allreduce", x, compress=name)
