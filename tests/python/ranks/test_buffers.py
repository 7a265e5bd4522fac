"""What serves as a buffer, and what is refused."""

import array
import ctypes
import gc
import mmap
import sys

import muster
import numpy as np
import pytest
from numpy.testing import assert_array_equal


def test_any_buffer_will_do(world, call):
    shared = mmap.mmap(-1, 4)
    shared[:] = bytes([1, 2, 3, 4])
    unaligned = np.frombuffer(bytearray(33), "f8", offset=1)
    unaligned[:] = [1, 2, 3, 4]
    spaced = memoryview(bytearray([1, 0, 2, 0, 3, 0, 4, 0]))[::2]
    for x in [bytearray([1, 2, 3, 4]), array.array("d", [1, 2, 3, 4]), (ctypes.c_int * 4)(1, 2, 3, 4), spaced]:
        call("allreduce", x)
        assert list(x) == [3, 6, 9, 12]
    for x in [shared, unaligned]:
        call("allreduce", x)
        assert list(x[:]) == [3, 6, 9, 12]
    scalar = np.array(2.5)
    call("allreduce", scalar)
    assert scalar == 7.5
    assert "torch" not in sys.modules


def test_records_and_strings_can_be_moved(world, call):
    names = np.array(["zero", "one", "two"])
    out = np.zeros(6, names.dtype)
    call("allgatherv", out, [1, 2, 3], np.repeat(names[world.rank : world.rank + 1], world.rank + 1))
    assert_array_equal(out, np.repeat(names, [1, 2, 3]))
    records = np.array([(world.rank, 0.5)], [("Order", "i2"), ("P", "f8")])
    call("broadcast", records, root=1)
    assert records.tolist() == [(1, 0.5)]


@pytest.mark.parametrize("dtype", ["datetime64[s]", "timedelta64[ms]", [("when", "M8[D]"), ("what", "f4")]])
def test_dates_and_durations_can_be_moved(world, call, dtype):
    whole = np.arange(1, 7).astype(dtype)
    call("allgather", out := np.zeros_like(whole), whole.reshape(2, 3)[:, world.rank])
    assert_array_equal(out, whole.reshape(2, 3).T.ravel())
    call("broadcast", single := whole[world.rank, ...].copy(), root=2)
    assert single == whole[2]


def test_an_array_cannot_be_resized_under_a_request(world):
    x = np.zeros(4)
    request = world.irecv(memoryview(x[1:]), world.rank)
    with pytest.raises(ValueError, match="cannot resize"):
        x.resize(1 << 20, refcheck=False)
    world.send(np.ones(3), world.rank)
    request.wait()
    x.resize(5, refcheck=False)
    assert x.tolist() == [0, 1, 1, 1, 0]


def test_ranks_may_lay_an_array_out_differently(world, call):
    values = np.arange(24.0).reshape(2, 3, 4)
    padded = np.full((2, 5, 6), -1.0)
    x = [np.empty((2, 3, 4)), np.empty((4, 3, 2)).T, padded[::-1, 1:4, :4]][world.rank]
    x[:] = values
    call("allreduce", x)
    assert_array_equal(x, 3 * values)
    assert (padded == -1).sum() == padded.size - (24 if world.rank == 2 else 0)


def test_a_read_only_buffer_serves_wherever_it_is_only_read(world, call):
    x = b"abc" if world.rank == 0 else bytearray(3)
    call("broadcast", x)
    assert x == b"abc"
    out = np.zeros((3, 4))
    call("allgather", out, np.broadcast_to(float(world.rank), 4))
    assert_array_equal(out.T, [[0, 1, 2]] * 4)


def test_an_array_in_shared_memory_outlives_its_group(world):
    with world.duplicate() as group:
        x = group.empty((2, 3), "f4")
    gc.collect()
    assert (x.shape, x.dtype, world.empty(0).shape) == ((2, 3), np.float32, (0,))
    x[:] = 1
    world.allreduce(x)
    assert_array_equal(x, 3)
    with pytest.raises(muster.Limit):
        world.empty(1 << 50, "u1")
    with pytest.raises(muster.InvalidArgument, match="dtype"):
        world.empty(3, object)
    with pytest.raises(ValueError, match="negative"):
        world.empty(-1)


THREE, NINE = np.zeros(3), np.zeros(9)
REPEATING = np.lib.stride_tricks.as_strided(np.zeros(1), [9], [0])


@pytest.mark.parametrize(
    ("argument", "reason", "name", "args"),
    [
        ("x", "read-only", "allreduce", [b"abc"]),
        ("out", "read-only", "allgather", [bytes(9), b"abc"]),
        ("x", "read-only", "recv", [b"abc"]),
        ("out", "share memory", "allgather", [REPEATING, THREE]),
        ("x", "byte order", "allreduce", [np.zeros(3, ">f4")]),
        ("out", "byte order", "allgather", [np.zeros(9, ">f8"), THREE]),
        ("out", "dtype is f32, but x has f64", "allgather", [np.zeros(9, "f4"), THREE]),
        ("out", "holds 10 elements, but the result has 9", "allgather", [np.zeros(10), THREE]),
        ("out", "None", "allgather", [None, THREE]),
        ("x", "do not divide", "alltoall", [np.zeros(4), np.zeros(4)]),
        ("x", "not list", "allreduce", [[1, 2]]),
        ("x", "objects", "broadcast", [np.array([None])]),
        ("x", "needs numbers", "allreduce", [np.zeros(3, "U2")]),
        ("x", "needs numbers", "allreduce", [np.zeros(3, "M8[s]")]),
        ("out", "dtype is .*ms", "allgather", [np.zeros(9, "M8[ms]"), np.zeros(3, "M8[s]")]),
        ("x", "needs records", "allreduce", [THREE, "minloc"]),
        ("x", "needs records", "allreduce", [np.zeros(4, "f4,i8"), "minloc"]),
        ("op", "'mean' is none of", "allreduce", [THREE, "mean"]),
        ("op", "no meaning", "allreduce", [THREE, "band"]),
        ("root", "not in a group of 3", "broadcast", [THREE, 3]),
        ("root", "-1", "broadcast", [THREE, -1]),
        ("dest", "None", "send", [THREE, None]),
        ("source", "4294967295", "recv", [THREE, 2**32 - 1]),
        ("tag", "2147483648", "send", [THREE, 0, 2**31]),
        ("counts", "2 are given", "allgatherv", [NINE, [3, 3], THREE]),
        ("send_counts", "negative", "alltoallv", [NINE, [1, 1, 1], THREE, [1, -1, 1]]),
        ("recv_counts", "add up to 12", "alltoallv", [NINE, [4, 4, 4], THREE, [1, 1, 1]]),
    ],
)
def test_a_mistake_names_its_argument_and_spares_the_group(world, call, argument, reason, name, args):
    with pytest.raises(muster.InvalidArgument, match=reason) as refusal:
        call(name, *args)
    assert refusal.value.argument == argument
    assert f"invalid {argument}" in str(refusal.value)
    world.barrier()
