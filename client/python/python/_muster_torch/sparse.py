"""The sum of sparse tensors, as DDP needs for sparse embeddings."""

import math

import torch
from muster import _native


def allreduce(group: _native.Group, tensor: torch.Tensor, timeout: float | None) -> torch.Tensor:
    """Gathers every rank's entries and gives their sum. It blocks, since the lengths must come first."""
    own = tensor.coalesce()
    indices, values = own.indices(), own.values()
    entries = torch.empty(group.size, dtype=torch.int64)
    group.run("allgather", entries, torch.tensor([values.shape[0]]), timeout=timeout)

    def gather(rows: torch.Tensor) -> torch.Tensor:
        everyones = rows.new_empty((int(entries.sum()), *rows.shape[1:]))
        counts = (entries * math.prod(rows.shape[1:])).tolist()
        group.run("allgatherv", everyones, rows, out_counts=counts, timeout=timeout)
        return everyones

    total = torch.sparse_coo_tensor(gather(indices.T).T, gather(values), tensor.shape, check_invariants=True)
    return total.coalesce()
