"""DDP's built-in FP16 hook, which refuses every future that was made in Python."""

import functools

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


@functools.cache
def replace_builtin_fp16() -> None:
    """Gives models on Muster's groups torch's Python version of that hook, which computes the same."""
    original, cpu = DistributedDataParallel._register_builtin_comm_hook, torch.device("cpu")

    @functools.wraps(original)
    def register(model: DistributedDataParallel, comm_hook_type: dist.BuiltinCommHookType) -> None:
        group = model.process_group
        is_ours = (
            model.device_type == "cpu" and cpu in group._device_types and group._get_backend(cpu).name() == "muster"
        )
        if is_ours and comm_hook_type == dist.BuiltinCommHookType.FP16_COMPRESS:
            from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

            model.register_comm_hook(group, fp16_compress_hook)
        else:
            original(model, comm_hook_type)

    DistributedDataParallel._register_builtin_comm_hook = register
