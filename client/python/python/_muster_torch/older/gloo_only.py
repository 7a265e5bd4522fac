"""Lets Muster's groups into the two functions that 2.13 keeps for Gloo. Later releases take any backend."""

import functools
import types
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d


def _divert(function: Any, replacement: Callable[..., Any]) -> None:
    """Makes `function` call `replacement` with its former self first. The program may have imported it by name."""
    original = types.FunctionType(function.__code__, function.__globals__, function.__name__, function.__defaults__)
    function.__code__ = (lambda *args, _replacement, **named: _replacement(*args, **named)).__code__
    function.__defaults__, function.__kwdefaults__ = None, {"_replacement": functools.partial(replacement, original)}


@functools.cache
def admit(ours: type[dist.ProcessGroup]) -> None:
    def set_timeout(original: Callable[..., Any], timeout: timedelta, group: Any = None) -> Any:
        meant = dist.group.WORLD if group is None else group
        return meant.set_timeout(timeout) if isinstance(meant, ours) else original(timeout, group)

    def barrier(
        original: Callable[..., Any], group: Any = None, timeout: Any = None, wait_all_ranks: bool = False
    ) -> Any:
        meant = dist.group.WORLD if group is None else group
        if not isinstance(meant, ours):
            return original(group, timeout, wait_all_ranks)
        return meant.monitored_barrier(timeout, wait_all_ranks)

    _divert(distributed_c10d._set_pg_timeout, set_timeout)
    _divert(distributed_c10d.monitored_barrier, barrier)
