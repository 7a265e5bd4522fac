"""Whole PyTorch jobs: how they start, find their daemons, fail and end. No program here imports muster."""

import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, free_port, python, rank_tests, until

EXAMPLE = ROOT / "client/python/examples/train_ddp.py"


def torchrun(machine, *words):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 3]
    return machine.start([*launcher, "--master-addr", "127.0.0.1", "--master-port", free_port(), *words]).finish()


def by_hand(machine, command, each):
    """Starts a rank for each set of variables, with no launcher that would end the others when one fails."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": len(each)}
    return [machine.start(command, RANK=rank, **shared, **own) for rank, own in enumerate(each)]


def on_one_daemon(machine, ranks):
    return [{"MUSTER_SOCKET": machine.daemon(network=False).socket}] * ranks


def private_daemons(machine):
    """The folders of the machine's private daemons, and the processes that name one."""
    found = list(machine.folder.glob("muster-*"))
    for process in Path("/proc").glob("[0-9]*"):
        try:
            found += [process] * (f"{machine.folder}/muster-" in (process / "cmdline").read_text(errors="replace"))
        except OSError:
            continue
    return found


def test_the_tests_for_ranks_pass_under_torchrun_with_no_daemon(machine):
    assert torchrun(machine, "--no-python", *rank_tests(ROOT / "tests/torch/ranks")).count(" passed") == 3
    until(lambda: not private_daemons(machine))


def test_the_tests_for_ranks_pass_on_two_nodes(machine):
    first, second = ({"MUSTER_SOCKET": machine.daemon().socket} for _ in range(2))
    for rank in by_hand(machine, rank_tests(ROOT / "tests/torch/ranks"), [first, second, first]):
        assert " passed" in rank.finish()


def test_the_example_learns_what_it_does_with_gloo(machine):
    # With Gloo a rank may abort while the interpreter ends, so that run skips the ending.
    abruptly = python(f"import os, runpy; runpy.run_path({str(EXAMPLE)!r}, run_name='__main__'); os._exit(0)")
    ours, gloos = (
        [float(loss) for loss in re.findall(r"loss (\S+)", torchrun(machine, *words))]
        for words in ([EXAMPLE], ["--no-python", *abruptly, "gloo"])
    )
    assert len(ours) == 12 and ours[-1] < ours[0] / 2
    assert ours == pytest.approx(gloos, abs=1e-4)


def test_sharded_and_compiled_models_learn_what_they_do_with_gloo(machine):
    for rank in by_hand(machine, [sys.executable, ROOT / "tests/torch/parallel.py"], [{}] * 4):
        assert "alike" in rank.finish()


def test_spawned_ranks_can_start_again_and_again_by_any_method(machine):
    (script := machine.folder / "spawn.py").write_text(f"""
import torch, torch.distributed as dist, torch.multiprocessing as mp

def add(rank, group=None):
    dist.all_reduce(x := torch.tensor(rank + 20), group=group)
    print(f"sum {{x}};")
    dist.destroy_process_group()

def main(rank):
    kept = dist.FileStore("kept", 2)
    for how in [dict(init_method="tcp://127.0.0.1:{free_port()}"), dict(init_method="file://{machine.folder}/file")]:
        dist.init_process_group("muster", rank=rank, world_size=2, **how)
        add(rank)
    for _ in range(3):
        dist.init_process_group("muster", rank=rank, world_size=2, store=kept)
        add(rank)
    dist.init_process_group("gloo", rank=rank, world_size=2, store=kept)
    add(rank, dist.new_group(backend="muster"))

if __name__ == "__main__":
    mp.spawn(main, nprocs=2)
""")
    assert machine.start([sys.executable, script]).finish().count("sum 41;") == 12
    until(lambda: not private_daemons(machine))


TRAINING = """
    import torch, torch.distributed as dist
    dist.init_process_group("muster")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(300, 300))
    try:
        for step in range(10**6):
            model(torch.ones(300)).sum().backward()
            if step == 3:
                print("training")
    except RuntimeError as error:
        print("raised:", error)
    dist.destroy_process_group()
"""


def test_a_killed_rank_raises_in_the_others_even_if_it_started_the_daemon(machine):
    victim, *others = by_hand(machine, python(TRAINING), [{}] * 3)
    for rank in (victim, *others):
        rank.expect("training")
    victim.kill()
    for rank in others:
        assert re.search(r"raised:.*RankFailed.*ranks? 0", rank.finish(), re.DOTALL)
    until(lambda: not private_daemons(machine))


def test_an_exit_serves_ranks_that_come_late_unless_it_is_a_crash(machine):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("muster")
        rank, x = dist.get_rank(), torch.full([1 << 20], dist.get_rank() + 5)
        pair, never_called = dist.new_group([0, 1]), dist.new_group([1, 2])
        dist.barrier()
        if rank == 0:
            dist.all_reduce(x, group=pair, async_op=True)
        elif rank == 2:
            dist.barrier(never_called, async_op=True)
            1 / 0
        else:
            try:
                dist.recv(x, 0)
            except RuntimeError as error:
                print(type(error).__name__)
            dist.all_reduce(x, group=pair)
            print("sum", x.min().item())
            input()
    """
    each = [own | {"stdin": subprocess.PIPE} for own in on_one_daemon(machine, 3)]
    leaver, stayer, crasher = by_hand(machine, python(source), each)
    assert leaver.finish() == "" and "ZeroDivisionError" in crasher.finish(1)
    stayer.communicate(b"\n")
    assert stayer.finish() == "RankFailed\nsum 11\n"


def test_a_mismatch_that_nobody_waited_for_fails_the_process(machine):
    source = """
        import torch, torch.distributed as dist
        dist.init_process_group("muster")
        rank = dist.get_rank()
        works = [dist.all_reduce(torch.ones(1 + rank), async_op=True) for _ in range(2)]
        if rank == 1:
            try:
                works[0].wait()
            except RuntimeError:
                pass
        elif rank == 2:
            dist.destroy_process_group()
    """
    unaware, aware, destroyer = by_hand(machine, python(source), on_one_daemon(machine, 3))
    assert aware.finish() == ""
    for rank in (unaware, destroyer):
        assert re.search("muster: ranks.* disagreed.*allreduce", rank.finish(1))


def test_ranks_can_talk_in_exit_handlers_and_after_one_has_gone(machine):
    source = """
        import atexit, os, torch, torch.distributed as dist
        def last_words():
            x = dist.all_reduce(torch.ones(1), group=pair, async_op=True).get_future().wait()[0]
            print("sum", x.item())
        atexit.register(last_words)
        dist.init_process_group("muster")
        rank, pair, x = dist.get_rank(), dist.new_group([0, 1]), torch.zeros(1)
        if rank == 2:
            dist.send(x + 2, 0)
            os._exit(0)
        elif rank == 1:
            try:
                dist.recv(x, 2)
            except RuntimeError:
                dist.send(x + 1, 0)
        else:
            print(sorted((dist.recv(x), x.item()) for _ in range(2)))
    """
    first, second, _ = by_hand(machine, python(source), on_one_daemon(machine, 3))
    assert (first.finish(), second.finish()) == ("[(1, 1.0), (2, 2.0)]\nsum 2.0\n", "sum 2.0\n")


def test_a_private_daemon_leaves_the_ranks_service_manager_alone(machine):
    source = "import torch; torch.distributed.init_process_group('muster'); torch.distributed.barrier()"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as manager:
        manager.bind(str(machine.folder / "notify"))
        variables = {"NOTIFY_SOCKET": machine.folder / "notify", "TMPDIR": machine.folder / "missing"}
        by_hand(machine, python(source), [variables])[0].finish()
        with pytest.raises(BlockingIOError):
            manager.recv(100)


def test_a_private_daemon_goes_when_every_rank_is_killed_though_their_children_live(machine):
    source = """
        import os, sys, time, torch.distributed as dist
        dist.init_process_group("muster")
        if os.fork() == 0:
            while os.path.exists(os.environ["TMPDIR"]):
                time.sleep(0.1)
            os._exit(0)
        print("ready")
        time.sleep(600)
    """
    ranks = by_hand(machine, python(source), [{}] * 2)
    for rank in ranks:
        rank.expect("ready")
    assert private_daemons(machine)
    for rank in ranks:
        rank.kill()
    until(lambda: not private_daemons(machine))


@pytest.mark.parametrize("problem", ["there is no daemon", "no network port is open"])
def test_a_job_on_several_nodes_says_on_every_rank_what_to_start(machine, problem):
    nodes = [{"GROUP_RANK": node} for node in range(2)]
    if "port" in problem:
        nodes = [node | {"MUSTER_SOCKET": machine.daemon(network=False).socket} for node in nodes]
    for rank in by_hand(machine, python("import torch; torch.distributed.init_process_group('muster')"), nodes):
        assert re.search(f"{problem}.*muster keygen.*muster daemon --key-file", rank.finish(1))
    assert not private_daemons(machine)


def test_a_program_that_never_names_muster_is_not_changed(machine):
    source = """
        import sys, torch.distributed as dist
        dist.init_process_group("cpu:gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert (dist.group.WORLD.name(), dist.group.WORLD._get_sequence_number_for_group()) == ("gloo", 0)
        dist.destroy_process_group()
        print([name for name in sys.modules if "muster" in name])
    """
    assert machine.start(python(source)).finish() == "['_muster_torch']\n"
