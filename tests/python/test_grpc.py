"""Ranks that have only generated stubs, beside native ones."""

import os
import sys
from pathlib import Path

import pytest
from harness import ROOT, python

EXAMPLE = ROOT / "client/grpc/allreduce.py"


@pytest.fixture
def with_stubs(machine):
    """Words to put before a Python command, so that `muster` is the generated package and not the client."""
    stubs = machine.folder / "stubs"
    (stubs / "muster").mkdir(parents=True)
    (stubs / "muster/__init__.py").touch()
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I", ROOT / "proto/api"]
    protoc += [f"--python_out={stubs}", f"--grpc_python_out={stubs}", *(ROOT / "proto/api/muster/v1").glob("*.proto")]
    machine.start(protoc).finish()
    return ["env", f"PYTHONPATH={stubs}:{EXAMPLE.parent}"]


def test_the_example_runs(machine, with_stubs):
    output = machine.run(3, [*with_stubs, sys.executable, EXAMPLE])
    assert output.count("there are 3 of us, and our numbers add up to 3") == 3


@pytest.mark.parametrize(("end", "status"), [("me.leave()", 0), ("raise SystemExit(3)", 3)])
def test_no_thread_of_grpcios_is_left_for_the_exit_to_freeze(machine, with_stubs, end, status):
    source = f"""
        import atexit, threading, time
        from allreduce import Rank
        # Slow threads are still at work when the program ends. The first to register is the last to run.
        threading.setprofile(lambda *_: time.sleep(0.001))
        atexit.register(lambda: print("threads:", threading.active_count()))
        me = Rank()
        me.transfer(kind="KIND_BARRIER")
        {end}
    """
    assert "threads: 1\n" in machine.job([[*with_stubs, *python(source)]])[0].finish(status)


def test_rust_c_python_and_grpc_ranks_share_a_job_on_three_nodes(machine, with_stubs):
    target, c_rank = Path(os.environ["target"]), machine.folder / "c_rank"
    compile_c = ["cc", "-Wall", "-Werror", "-I", ROOT / "client/c/include", ROOT / "tests/python/rank.c", "-o", c_rank]
    machine.start([*compile_c, f"-L{target}", f"-Wl,-rpath,{target}", "-lmuster"]).finish()
    commands = [
        [target / "examples/allreduce"],
        [c_rank],
        [sys.executable, ROOT / "client/python/examples/sum.py"],
        [*with_stubs, sys.executable, EXAMPLE],
    ]
    for number, rank in enumerate(machine.job(commands, [machine.daemon() for _ in range(3)])):
        assert f"rank {number}: there are 4 of us, and our numbers add up to 6" in rank.finish()


# Rank 1 of 3. Its steps are those of NATIVE.
GRPC_ONLY = """
    import contextlib, grpc, numpy as np
    from allreduce import Rank
    from muster.v1 import muster_pb2 as api, types_pb2 as types

    me = Rank()

    def run(kind, x=(), **more):
        data = np.asarray(x, "i8").tobytes()
        return np.frombuffer(me.transfer(data, kind=f"KIND_{kind}", dtype="DTYPE_I64", **more), "i8")

    long = np.arange(1_500_001)
    assert np.array_equal(run("ALLREDUCE", 2 * long, count=len(long), reduction="REDUCTION_SUM"), 6 * long)
    assert np.array_equal(run("BROADCAST", count=len(long), root=2), -long)
    assert list(run("ALLTOALLV", [10, 11, 12, 12], input_counts=[1, 1, 2], output_counts=[0, 1, 2])) == [11, 21, 21]
    run("BARRIER")
    assert list(run("RECV", count=5, tag=4)) == [7, 8]

    pairs = run("ALLGATHER", [5, -1], count=2).reshape(3, 2)
    ranks = sorted((rank for rank in range(3) if pairs[rank, 0] == 5), key=lambda rank: pairs[rank, 1])
    formed = me.daemon.FormGroup(api.FormGroupRequest(session=me.session, ranks=ranks))
    assert formed.rank == 1 and list(run("ALLGATHER", [1], count=1, group=formed.group)) == [2, 1]

    def failure(*args, **more):
        try:
            run(*args, **more)
        except grpc.RpcError as error:
            return error.code(), types.Error.FromString(dict(error.trailing_metadata())["muster-error-bin"])

    code, error = failure("BROADCAST", count=1, root=3)
    assert (code, error.argument) == (grpc.StatusCode.INVALID_ARGUMENT, "root")
    code, error = failure("ALLREDUCE", [1, 2], count=2, reduction="REDUCTION_SUM", group=formed.group)
    assert (code, error.kind) == (grpc.StatusCode.FAILED_PRECONDITION, types.ERROR_KIND_MISMATCH)
    with contextlib.suppress(grpc.RpcError):  # It may report the mismatch again.
        me.daemon.FreeGroup(api.GroupRequest(session=me.session, group=formed.group))
    run("BARRIER")
    me.leave()
"""

NATIVE = """
    import muster, numpy as np, pytest

    world = muster.init()
    rank, long = world.rank, np.arange(1_500_001)
    x = (rank + 1) * long
    world.allreduce(x)
    assert np.array_equal(x, 6 * long)
    world.broadcast(-long, root=2)
    out = np.zeros(rank + 1, "i8")
    world.alltoallv(out, [0, len(out) - rank // 2, 0], np.full(rank, 21), [0, rank, 0])
    assert list(out) == ([12, 12, 0] if rank else [10])
    world.barrier()
    if rank == 0:
        world.send(np.array([7, 8]), dest=1, tag=4)

    if pair := world.split(5 if rank else None, key=-rank):
        out = np.zeros(2, "i8")
        pair.allgather(out, np.array([rank]))
        assert list(out) == [2, 1]
        with pytest.raises(muster.Mismatch):
            pair.allreduce(np.ones(3, "i8"))
    with pytest.raises(muster.Error, match="root"):
        world.broadcast(np.zeros(1, "i8"), root=3)
    world.barrier()
"""


@pytest.mark.parametrize("nodes", [1, 3])
def test_a_grpc_rank_does_what_native_ones_do(machine, with_stubs, nodes):
    commands = [python(NATIVE), [*with_stubs, *python(GRPC_ONLY)], python(NATIVE)]
    for rank in machine.job(commands, [machine.daemon() for _ in range(nodes)]):
        rank.finish()
