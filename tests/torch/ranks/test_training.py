"""Parallel training, against one process that sees every rank's batch."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from muster.ddp import bf16_hook, int8_hook
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(7, 50), nn.Tanh(), nn.Linear(50, 50), nn.Tanh(), nn.Linear(50, 2))


def train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches:
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        optimizer.step()
    return list(model.parameters())


@pytest.mark.parametrize("options", [{}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}])
def test_ddp_with_many_buckets(rank, options):
    model, batches = network(), torch.randn(4, 3, 5, 7)
    parallel = DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=0.001, **options)
    assert_close(train(parallel, batches[:, rank]), train(model, batches))


def test_ddp_with_large_and_small_buckets_in_turn(rank):
    torch.manual_seed(0)
    model, batches = (
        nn.Sequential(*(nn.Linear(*widths) for widths in [(7, 600), (600, 600), (600, 9)])),
        torch.randn(3, 3, 5, 7),
    )
    parallel = DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=0.001)
    assert_close(train(parallel, batches[:, rank]), train(model, batches))


def test_ddp_with_a_hook_that_compresses(rank):
    model, batches = network(), torch.randn(4, 3, 5, 7)
    parallel = DistributedDataParallel(copy.deepcopy(model))
    parallel.register_comm_hook(None, fp16_compress_hook)
    assert_close(train(parallel, batches[:, rank]), train(model, batches), atol=1e-3, rtol=0)


def test_ddp_trains_to_the_same_loss_with_each_of_musters_hooks(rank):
    x = torch.randn(3, 64, 7, generator=torch.Generator().manual_seed(1))
    y = torch.stack([x[..., 0] * x[..., 1], x.sum(-1).sin()], -1)

    def loss(hook, dtype=torch.float32, steps=100):
        parallel = DistributedDataParallel(network().to(dtype))
        if hook:
            parallel.register_comm_hook(None, hook)
        optimizer = torch.optim.SGD(parallel.parameters(), lr=0.1, momentum=0.5)
        for _ in range(steps):
            optimizer.zero_grad()
            nn.functional.mse_loss(parallel(x[rank].to(dtype)), y[rank].to(dtype)).backward()
            optimizer.step()
        dist.all_gather_object(everyones := [None] * 3, weights := list(parallel.parameters()))
        assert_close(everyones, [weights] * 3, atol=0, rtol=0)
        return nn.functional.mse_loss(parallel.module.float()(x), y).item()

    exact = loss(None)
    assert exact < loss(None, steps=0) / 2
    assert [loss(bf16_hook), loss(int8_hook)] == pytest.approx([exact] * 2, rel=0.01)
    assert loss(int8_hook, torch.bfloat16, 5) == pytest.approx(loss(None, steps=5), rel=0.01)


def test_ddp_with_ranks_that_run_out_of_batches(rank):
    parallel, batches = DistributedDataParallel(network(), find_unused_parameters=True), torch.randn(4, 3, 5, 7)
    with parallel.join():
        weights = train(parallel, batches[: 2 + rank, rank])
    dist.all_gather_object(everyones := [None] * 3, weights)
    assert_close(everyones, [weights] * 3, atol=0, rtol=0)
    assert not torch.equal(weights[0], network()[0].weight)


@pytest.mark.parametrize("hook", [None, int8_hook])
def test_ddp_with_sparse_gradients(rank, hook):
    torch.manual_seed(0)
    model, batches = nn.Embedding(20, 3, sparse=True), torch.randint(20, (4, 3, 5))
    parallel = DistributedDataParallel(copy.deepcopy(model))
    if hook:
        parallel.register_comm_hook(None, hook)
    assert_close(train(parallel, batches[:, rank]), train(model, batches))


def test_fsdp2_and_its_checkpoints(rank):
    model, batches = network(), torch.randn(4, 3, 5, 7)
    sharded, mesh = copy.deepcopy(model), init_device_mesh("cpu", (3,))
    for module in [*sharded[::2], sharded]:
        fully_shard(module, mesh=mesh)
    expected = train(model, batches)
    assert_close([shard.full_tensor() for shard in train(sharded, batches[:, rank])], expected)

    checkpoint.async_save(sharded.state_dict(), checkpoint_id="checkpoint").result()
    dist.barrier()
    restored = network()
    checkpoint.load(restored.state_dict(), checkpoint_id="checkpoint")
    assert_close(list(restored.parameters()), expected)
