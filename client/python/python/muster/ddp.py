"""Communication hooks for DistributedDataParallel, which compress gradients between nodes.

    model.register_comm_hook(None, muster.ddp.int8_hook)

The state is the model's process group, or None for the default one. Its backend must be "muster".
"""

from typing import Any

import torch
import torch.distributed as dist

from muster._errors import invalid

__all__ = ["bf16_hook", "int8_hook"]


def bf16_hook(group: dist.ProcessGroup | None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages gradients, which cross the network as bf16 and are added as f32."""
    return _average(group, bucket.buffer(), "bf16")


def int8_hook(group: dist.ProcessGroup | None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Averages gradients, which cross the network as bytes, with a scale for each 64, and are added as f32."""
    return _average(group, bucket.buffer(), "int8")


def _average(group: Any, gradients: torch.Tensor, compress: str) -> torch.futures.Future[torch.Tensor]:
    backend = (dist.group.WORLD if group is None else group)._get_backend(gradients.device)
    if backend.name() != "muster":
        raise invalid("group", f"this hook needs the muster backend, not {backend.name()}")
    if gradients.is_sparse:
        # Only their rows that are not zero travel, and those exactly.
        work = backend.allreduce([gradients.div_(backend.size())])
    else:
        work = backend.average_compressed(gradients.float() if gradients.itemsize == 2 else gradients, compress)
    future: torch.futures.Future[torch.Tensor] = work.get_future().then(
        lambda done: done.value()[0].to(gradients.dtype)
    )
    return future
