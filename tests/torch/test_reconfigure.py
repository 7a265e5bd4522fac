"""c10d's reconfiguration, in the releases that have it."""

import pytest
import torch.distributed as dist
from harness import python

pytestmark = pytest.mark.skipif(not hasattr(dist, "_reconfigure"), reason="it came with PyTorch 2.14")

# The ranks share no store, and pass their handles through files.
PROGRAM = """
    import os, pathlib, time
    from datetime import timedelta
    import pytest, torch, torch.distributed as dist

    me = os.environ["NAME"]
    dist.init_process_group("muster", store=dist.HashStore(), rank=0, world_size=1, enable_reconfigure=True)
    assert dist._supports_reconfigure()
    with pytest.raises(RuntimeError, match="reconfigure first"):
        dist.all_reduce(torch.ones(1))
    pathlib.Path(f"{me}.draft").write_text(dist._get_reconfigure_handle())
    os.rename(f"{me}.draft", f"{me}.handle")

    def handle(name):
        while not os.path.exists(f"{name}.handle"):
            time.sleep(0.01)
        return pathlib.Path(f"{name}.handle").read_text()

    def train(uuid, names, container=list):
        dist._reconfigure(uuid, container(map(handle, names)), timeout=timedelta(seconds=150)).wait()
        size = len(names)
        assert dist.get_world_size() == size and (container is set or dist.get_rank() == names.index(me))
        ranks = [None] * size
        dist.all_gather_object(ranks, dist.get_rank())
        assert ranks == list(range(size))
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([[float(dist.get_rank())]])).sum().backward()
        assert model.module.weight.grad.item() == pytest.approx((size - 1) / 2)

    if me != "d":
        train(1, "abc")
        if me == "a":
            os._exit(0)
        with pytest.raises(RuntimeError, match="rank 0"):
            dist.all_reduce(torch.ones(1))
        train(2, "cb")
        for uuid, peer, why in [(2, handle(me), "already used"), (9, handle("a"), "among"), (9, "x", "not from")]:
            with pytest.raises(RuntimeError, match=why):
                dist._reconfigure(uuid, [peer])
        dist.barrier()
        # Nobody answers this, and it must not hold up the next configuration.
        pending = dist.all_reduce(torch.ones(1), async_op=True) if me == "b" else None
    train(3, "bcd", set)
    if me == "b":
        with pytest.raises(RuntimeError):
            pending.wait()
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("daemons", [0, 2])
def test_a_group_loses_its_first_rank_and_takes_in_another(machine, daemons):
    places = [{"MUSTER_SOCKET": machine.daemon().socket} for _ in range(daemons)] or [{}]
    ranks = [machine.start(python(PROGRAM), NAME=name, **places[n % len(places)]) for n, name in enumerate("abcd")]
    for rank in ranks:
        rank.finish()
