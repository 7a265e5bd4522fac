"""Tensors in the Python client."""

import threading

import muster
import pytest
import torch
from harness import python, until
from torch.distributed._functional_collectives import AsyncCollectiveTensor


def test_tensors_serve_as_buffers(machine):
    source = """
        import muster, numpy, torch
        world = muster.init()
        values = torch.arange(6.0).reshape(2, 3)
        for allreduce in (world.allreduce, lambda x: world.iallreduce(x).wait()):
            strided = values.T.contiguous().T
            for x in (values.bfloat16(), values.clone().requires_grad_(), values.long(), values.cfloat(), strided):
                allreduce(x)
                assert torch.equal(x, 2 * values.to(x.dtype))

        out = numpy.zeros(4, "f4")
        world.allgather(out, torch.tensor(world.rank + 0.5).expand(2))
        assert list(out) == [0.5, 0.5, 1.5, 1.5]
        x = torch.full([3], world.rank + 1.0).to(torch.float8_e4m3fn)
        world.broadcast(x, root=1)
        assert x.float().tolist() == [2, 2, 2]

        x = torch.ones(1 << 22)
        request = world.iallreduce(x)
        x.data = torch.zeros(1)
        request.wait()
    """
    machine.run(2, python(source))


@pytest.fixture
def alone(machine):
    with muster.init(job="alone", rank=0, size=1, socket=machine.daemon(network=False).socket) as world:
        yield world


COUNT = 1 << 20
# What may happen to a tensor, and whether it is refused.
CHANGES = {
    "resize": (lambda x: x.resize_(2 * COUNT), True),
    "resize_as_output": (lambda x: torch.ones(2 * COUNT, out=x), True),
    "free": (lambda x: x.untyped_storage().resize_(0), True),
    "share": (lambda x: x.share_memory_(), False),
    "set": (lambda x: x.set_(torch.zeros(1)), False),
}


@pytest.mark.filterwarnings("ignore:An output with")
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("blocking", [False, True])
def test_a_tensor_keeps_its_memory_under_a_pending_receive(alone, change, blocking):
    (act, is_refused), x = CHANGES[change], torch.zeros(COUNT)
    view, refusals = x[:], []

    def meddle():
        try:
            act(x)
        except RuntimeError as refusal:
            refusals.append(str(refusal))
        alone.send(torch.full([COUNT], 7.0), 0)

    if blocking:
        threading.Thread(target=lambda: [until(lambda: not view.untyped_storage().resizable()), meddle()]).start()
        alone.recv(x)
    else:
        request = alone.irecv(x)
        meddle()
        request.wait()
    assert ["not resizable" in refusal for refusal in refusals] == [True] * is_refused
    assert view.eq(7).all()
    assert x.untyped_storage().nbytes() >= x.numel() * 4


def test_a_storage_can_be_resized_once_its_last_request_has_finished(alone):
    x = torch.zeros(4)
    requests = [alone.irecv(x[at : at + 2], tag=at) for at in (0, 2)]
    for at, request in zip((0, 2), requests, strict=True):
        assert not x.untyped_storage().resizable()
        alone.send(torch.ones(2), 0, at)
        request.wait()
    assert x.resize_(COUNT)[:4].tolist() == [1] * 4


def shrunk(size):
    x = torch.ones(4)[2:]
    x.untyped_storage().resize_(size)
    return x


@pytest.mark.parametrize(
    ("reason", "tensor"),
    [
        ("not on the CPU", torch.ones(2, device="meta")),
        ("not a dense tensor", torch.ones(2).to_sparse()),
        ("not a dense tensor", AsyncCollectiveTensor(torch.ones(4))[2:]),
        ("not a dense tensor", shrunk(0)),
        ("past the 12 bytes", shrunk(12)),
        ("share memory", torch.ones(1).expand(2)),
        ("resolve_conj", torch.ones(2, dtype=torch.cfloat).conj()),
        ("resolve_neg", torch.ones(2, dtype=torch.cfloat).conj().imag),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_tensor_whose_memory_is_not_its_values_is_refused(alone, reason, tensor):
    with pytest.raises(muster.InvalidArgument, match=f"invalid x: .*{reason}"):
        alone.allreduce(tensor)
