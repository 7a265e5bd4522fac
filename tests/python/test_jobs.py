"""Whole jobs of Python ranks: their results, their ends and their failures."""

import re
import signal
import sys

import muster
import pytest
from harness import MUSTER, PATIENCE, ROOT, python, rank_tests


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_tests_for_ranks_pass_on_every_rank(machine, nodes):
    assert machine.run(3, rank_tests(ROOT / "tests/python/ranks"), nodes).count(" passed") == 3


@pytest.mark.parametrize(
    ("name", "line", "times"),
    [
        ("sum", "there are 4 of us, and our numbers add up to 6", 4),
        ("pipeline", "passed 4 ranks, and begins [3. 4. 5.]", 1),
        ("redistribute", "right: True", 4),
    ],
)
def test_the_example_runs(machine, name, line, times):
    assert machine.run(4, [sys.executable, ROOT / f"client/python/examples/{name}.py"], nodes=2).count(line) == times


def test_the_code_in_the_manual_runs(machine):
    pages = [(ROOT / f"docs/tasks/{name}.md").read_text() for name in ["python", "delta", "redistribution"]]
    blocks = re.findall(r"```python\n(.*?)```", "".join(pages), re.DOTALL)
    assert machine.run(3, python("\n".join(blocks))).count("[3. 3. 3. 3.]") == 3


def test_a_rank_can_say_who_it_is(machine):
    socket = machine.daemon().socket
    with muster.init(job="by hand", rank=0, size=1, socket=socket, timeout=float("inf")) as world:
        assert (world.rank, world.size, world.allgather_object("me")) == (0, 1, ["me"])
    with pytest.raises(muster.Timeout) as failure:
        muster.init(job="lonely", rank=1, size=3, socket=socket, timeout=0.2)
    assert failure.value.missing == [0, 2]
    for argument, options in [("job", {"rank": 0, "size": 2}), ("timeout", {"timeout": -1})]:
        with pytest.raises(muster.InvalidArgument, match=f"invalid {argument}"):
            muster.init(socket=socket, **options)


def test_a_missing_daemon_is_named(machine):
    with pytest.raises(muster.NoDaemon, match="nowhere.sock.*muster daemon"):
        muster.init(socket=machine.folder / "nowhere.sock")


def waiting_rank(call, failure, then="pass"):
    return python(f"""
        import asyncio, muster, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        world = muster.init()
        async def awaiting():
            await world.ibarrier()
        try:
            print("waiting")
            {call}
        except {failure} as error:
            {then}
            print("raised", vars(error))
    """)


SLEEPER = python("import muster, time; world = muster.init(); print('joined'); time.sleep(600)")
WAITS = ["world.barrier()", "world.ibarrier().wait()", "asyncio.run(awaiting())"]
RECEIVE = "world.irecv(bytearray(9), delta=True)"
DELTA_WAITS = [f"{RECEIVE}.wait_for(1)", f"next({RECEIVE}.consume())"]
READING = "x = world.empty(1 << 20)\n            with world.irecv(x, delta=True).reading(): x.sum(), max(x)"
REDISTRIBUTE = "d = muster.Distribution(muster.Axis.block(2, 2)); world.redistribute(bytearray(1), d[::-1], b'x', d)"


@pytest.mark.parametrize("call", [*WAITS, *DELTA_WAITS, READING, REDISTRIBUTE])
def test_ctrl_c_ends_a_wait(machine, call):
    waiter, _ = machine.job([waiting_rank(call, "KeyboardInterrupt"), SLEEPER])
    waiter.expect("waiting")
    waiter.expect_asleep()
    waiter.send_signal(signal.SIGINT)
    assert "raised" in waiter.finish()


def test_ctrl_c_ends_a_join(machine):
    source = """
        import muster, signal
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        muster.init(job="lonely", rank=0, size=2)
    """
    assert "KeyboardInterrupt" in machine.job([python(source)])[0].finish(-signal.SIGINT)


def test_a_signal_handler_that_reenters_its_group_is_refused(machine):
    call = "signal.signal(signal.SIGALRM, lambda *_: world.barrier()); signal.alarm(1); world.barrier()"
    waiter, _ = machine.job([waiting_rank(call, "muster.InvalidArgument"), SLEEPER])
    assert "raised" in waiter.finish()


@pytest.mark.parametrize("call", WAITS)
def test_a_killed_rank_is_named(machine, call):
    waiter, victim = machine.job([waiting_rank(call, "muster.RankFailed"), SLEEPER])
    waiter.expect("waiting")
    victim.expect("joined")
    victim.kill()
    assert "raised {'ranks': [1]}" in waiter.finish()


@pytest.mark.parametrize("end", ["pass", "os.kill(os.getpid(), 9)"])
def test_a_producer_that_ends_halfway_fails_its_consumer(machine, end):
    producer = python(f"""
        import muster, os
        world, x = muster.init(), bytearray(1 << 22)
        request = world.isend(x, 1, delta=True)
        x[: 1 << 21] = b"!" * (1 << 21)
        request.ready(1 << 21)
        world.barrier()
        {end}
    """)
    consumer = python("""
        import muster
        world, x = muster.init(), bytearray(1 << 22)
        request = world.irecv(x, 0, delta=True)
        request.wait_for(1)
        try:
            world.barrier()
            for part in request.consume():
                assert 0 not in x[part]
        except muster.RankFailed as error:
            print("raised", error.ranks)
    """)
    assert machine.job([producer, consumer])[1].finish() == "raised [0]\n"


def test_the_survivors_of_a_kill_shrink_and_go_on(machine):
    survivor = python("""
        import muster, numpy as np
        world, x = muster.init(), np.ones(3)
        try:
            world.barrier()
        except muster.RankFailed:
            survivors = world.shrink()
            survivors.allreduce(x)
            print(survivors.rank, survivors.size, x[0])
    """)
    victim, first, second = machine.job([SLEEPER, survivor, survivor])
    victim.expect("joined")
    victim.kill()
    assert (first.finish(), second.finish()) == ("0 2 2.0\n", "1 2 2.0\n")


@pytest.mark.parametrize("call", WAITS)
def test_a_killed_daemon_is_noticed(machine, call):
    daemon = machine.daemon()
    waiter, _ = machine.job([waiting_rank(call, "muster.DaemonLost"), SLEEPER], [daemon])
    waiter.expect("waiting")
    daemon.kill()
    assert "raised" in waiter.finish()


def test_a_timeout_names_the_missing_rank(machine):
    waiter, _ = machine.job([waiting_rank("world.barrier()", "muster.Timeout"), SLEEPER], MUSTER_TIMEOUT="3s")
    assert "raised {'missing': [1]}" in waiter.finish()


def test_a_rank_that_exits_without_closing_still_delivers(machine):
    # The thread keeps the group from being collected, so only the exit can leave the job.
    early = python("""
        import muster, threading, time
        world = muster.init()
        threading.Thread(target=lambda group: time.sleep(600), args=[world], daemon=True).start()
        world.broadcast(b"parting words")
    """)
    late = python("""
        import muster, os, time
        world, x = muster.init(), bytearray(13)
        while not os.path.exists("gone"):
            time.sleep(0.01)
        world.broadcast(x)
        print(x.decode())
    """)
    root, other = machine.job([early, late])
    root.finish()
    (machine.folder / "gone").touch()
    assert other.finish() == "parting words\n"


def test_things_can_be_dropped_while_an_exception_unwinds(machine):
    source = """
        import muster, numpy as np
        world, d = muster.init(), muster.Distribution(muster.Axis.block(2, 2))
        for make in [
            lambda: world.iallreduce(np.ones(9)[::2]),
            lambda: world.duplicate().iallreduce(np.ones(9), delta=True),
            lambda: world.duplicate(),
            lambda: world.duplicate().plan_redistribution(d, d),
        ]:
            try:
                [make(), 1 / 0]
            except ZeroDivisionError:
                print("caught")
        world.barrier()
    """
    assert machine.run(2, python(source)).count("caught") == 8


def test_an_exit_handler_from_before_the_import_can_use_the_group(machine):
    source = """
        import atexit
        atexit.register(lambda: print(world.allgather_object(world.rank)))
        import muster
        world = muster.init()
    """
    assert machine.run(2, python(source)).count("[0, 1]") == 2


def test_a_mismatch_found_after_the_last_call_fails_the_process(machine):
    source = """
        import muster, os, time
        world = muster.init()
        while world.rank and not os.path.exists("called"):
            time.sleep(0.01)
        try:
            world.broadcast(b"x", root=world.rank)
            world.barrier() if world.rank else open("called", "w").close()
        except muster.Mismatch:
            open("found", "w").close()
        while not os.path.exists("found"):
            time.sleep(0.01)
    """
    unaware, _ = machine.job([python(source)] * 2)
    unaware.wait(PATIENCE)
    assert unaware.returncode > 0 and "broadcast" in unaware.output


def test_the_harness_shows_where_a_rank_overstays_even_at_its_exit(machine):
    source = """
        import time
        class Stuck:
            def __del__(self, sleep=time.sleep):
                print("leaving")
                sleep(600)
        stuck = Stuck()
    """
    launcher = machine.start([MUSTER, "run", "-n", 1, "--", *python(source)])
    launcher.expect("leaving")
    with pytest.raises(AssertionError, match=r"overstayed(?s:.*)in __del__"):
        launcher.finish(patience=0)
