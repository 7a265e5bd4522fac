"""Requests, threads and asyncio."""

import asyncio
import gc
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import muster
import numpy as np
import pytest
from numpy.testing import assert_array_equal


def test_a_request_is_unfinished_until_the_last_rank_calls(job, world):
    x = np.ones(4)
    if world.rank == 0:
        request = world.iallreduce(x)
        assert not request.test()
        with pytest.raises(TimeoutError):
            request.wait(timeout=0.02)
        job.barrier()
        request.wait()
        assert request.test() and request.wait() is None
    else:
        job.barrier()
        world.allreduce(x)
    assert_array_equal(x, 3)


@pytest.mark.parametrize("in_arena", [False, True])
def test_a_dropped_request_keeps_its_buffer_until_the_operation_ends(job, world, in_arena):
    x = world.empty(100_000) if in_arena else np.empty(100_000)
    x[:] = 1
    if world.rank == 0:
        alive = weakref.ref(x)
        world.iallreduce(x)
        del x
        gc.collect()
        assert alive() is not None
        world.empty(100_000)[:] = 1000
        job.barrier()
        world.barrier()
        while alive() is not None:
            world.send(b"", dest=0)
            world.recv(bytearray(), source=0)
    else:
        job.barrier()
        world.allreduce(x)
        assert_array_equal(x, 3)
        world.barrier()


@pytest.mark.parametrize("finish", ["barrier", "close"])
@pytest.mark.parametrize("step", [1, 2])
def test_a_dropped_request_still_gives_its_result(world, finish, step):
    x = np.ones(300_000)[::step]
    world.iallreduce(x)
    getattr(world, finish)()
    assert_array_equal(x, 3)


def test_a_finished_request_lets_go_of_its_buffer(world):
    x = bytearray([1])
    request = world.iallreduce(x)
    with pytest.raises(BufferError):
        x.append(0)
    request.wait()
    x.append(0)
    assert x == bytes([3, 0])


def test_a_wait_lets_other_threads_run(world, call):
    # The message is sent only if the timer gets the GIL while the main thread waits.
    threading.Timer(0.05, world.send, [b"!", world.rank]).start()
    assert call("recv", bytearray(1)).count == 1


def test_threads_may_wait_for_one_request(world):
    x = np.ones(1 << 18)
    time.sleep(0.03 * world.rank)
    request = world.iallreduce(x)
    with ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda _: request.wait() or x.sum(), range(3))) == [3 * x.size] * 3


def test_many_requests_can_be_awaited_beside_one_that_is_stuck(world):
    async def add(number):
        x = np.full(1000, number)
        await world.iallreduce(x)
        return x[-1]

    async def main():
        stuck = asyncio.ensure_future(world.irecv(bytearray(3), source=world.rank))
        assert await asyncio.gather(*map(add, range(200))) == [3 * number for number in range(200)]
        assert not stuck.done()
        await world.isend(b"go", dest=world.rank, tag=7)
        assert await stuck == (world.rank, 7, 2)

    asyncio.run(main())
    assert threading.active_count() == 2


def test_a_cancelled_await_leaves_the_operation_running(world):
    x = bytearray(2)
    request = world.irecv(x, source=world.rank)

    async def within(seconds):
        return await asyncio.wait_for(request, seconds)

    with pytest.raises(TimeoutError):
        asyncio.run(within(0.02))
    threading.Timer(0.02, world.send, [b"ok", world.rank]).start()
    assert asyncio.run(within(None)).count == 2 and x == b"ok"


def test_an_await_sleeps(world):
    async def main():
        threading.Timer(1, world.send, [b"", world.rank]).start()
        await world.irecv(bytearray(), source=world.rank)

    before = time.process_time()
    asyncio.run(main())
    assert time.process_time() - before < 0.25


def test_an_await_raises_the_failure(job, world):
    async def main():
        request = asyncio.ensure_future(world.irecv(bytearray(1)))
        await asyncio.to_thread(job.barrier)
        if world.rank == 1:
            world.abort()
        await request

    with pytest.raises(muster.Aborted):
        asyncio.run(main())
