"""A rank of four, which trains in each way on Gloo and on Muster, and compares what it has learnt."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 8))


def train(model, seed):
    optimizer, batches = torch.optim.SGD(model.parameters(), lr=0.1), torch.Generator().manual_seed(seed)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(5, 8, generator=batches)).square().mean().backward()
        optimizer.step()
    return [x.full_tensor() if isinstance(x, DTensor) else x.detach() for x in model.parameters()]


def fsdp_with_tensor_parallelism():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    model = parallelize_module(network(), mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
    with CommDebugMode() as mode:
        model(torch.ones(1, 8)).sum().item()
        dist.all_reduce(torch.ones(1))
    fully_shard(model, mesh=mesh["data"])
    return train(model, mesh["data"].get_local_rank()), mode.get_total_counts()


def compiled_ddp():
    return train(torch.compile(DistributedDataParallel(network()), backend="eager"), dist.get_rank())


def compiled_collective():
    group = dist.new_group()

    def function(x):
        y = x * dist.get_rank(group)
        dist.all_reduce(y, group=group)
        return y + dist.get_world_size(group)

    return torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(3))


results = {}
for backend in ("gloo", "muster"):
    dist.init_process_group(backend, f"file://{os.getcwd()}/{backend}", rank=int(os.environ["RANK"]), world_size=4)
    torch._dynamo.reset()
    results[backend] = [way() for way in (fsdp_with_tensor_parallelism, compiled_ddp, compiled_collective)]
    dist.barrier()
    dist.destroy_process_group()
torch.testing.assert_close(results["muster"], results["gloo"])
assert not torch.equal(results["muster"][0][0][0], network()[0].weight)
print("alike")
