"""Muster's entries in the flight recorder of 2.13, which takes none from Python. They are added to each dump."""

import collections
import functools
import itertools
import json
import os
import pickle
import sys
import threading
import traceback
import weakref
from threading import get_ident
from time import time_ns
from typing import Any

import muster
import torch
import torch.distributed as dist
from muster import _native
from torch._C import _distributed_c10d as c10d

from _muster_torch.backend import Backend
from _muster_torch.collectives import Recorder, Shapes

_ASKED_SIZE = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE")
_MESSAGES = {"send", "recv", "recvAnySource"}
# Gloo numbers its own groups from zero.
_group_ids = itertools.count(1 << 16)

# Each is a list that ends with the call's requests, or with None until the call has returned.
_calls: collections.deque[list[Any]] = collections.deque(maxlen=max(0, int(_ASKED_SIZE or 2000)))


def of(group: dist.ProcessGroup, backend: Backend) -> Recorder | None:
    """What records a group's calls, unless the flight recorder is turned off."""
    if not _calls.maxlen:
        return None
    _extend_dumps()
    # The group is named only after it has been made.
    owner, options = weakref.ref(group), backend.options
    about: dict[str, Any] = {"id": next(_group_ids), "ranks": backend.global_ranks, "options": options}
    collectives = messages = 0

    def record(name: str, given: Shapes, taken: Shapes) -> list[Any]:
        nonlocal collectives, messages
        if "name" not in about and (named := owner()) is not None:
            about.update(name=named.group_name, desc=named.group_desc)
        if name in _MESSAGES:
            messages += 1
        else:
            collectives += 1
        # A stack takes longer than a small operation, so it is kept only for those who ask for the recorder.
        stack = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())] if _ASKED_SIZE else ()
        _calls.append(call := [about, name, collectives, messages, given, taken, time_ns(), get_ident(), stack, None])
        return call

    return record


def _has_succeeded(request: _native.Request) -> bool:
    try:
        return request.test()
    except muster.Error:
        return False


def _dtype_name(dtype: torch.dtype) -> str:
    return str(torch.empty(0, dtype=dtype).type()).removeprefix("torch.").removesuffix("Tensor")


def _entry(number: int, call: list[Any], with_stack: bool) -> dict[str, Any]:
    about, name, collectives, messages, given, taken, created, thread, stack, requests = call
    is_over = requests is not None and all(map(_has_succeeded, requests))
    frames = [{"filename": code.co_filename, "line": line, "name": code.co_name} for code, line in stack]
    return {
        "record_id": number,
        "pg_id": about["id"],
        "process_group": (about.get("name", ""), about.get("desc", "")),
        "collective_seq_id": collectives,
        "p2p_seq_id": messages,
        "op_id": collectives + messages,
        "is_p2p": name in _MESSAGES,
        "profiling_name": f"muster:{name}",
        "input_sizes": [list(shape) for shape, _ in given],
        "input_dtypes": [_dtype_name(dtype) for _, dtype in given],
        "output_sizes": [list(shape) for shape, _ in taken],
        "output_dtypes": [_dtype_name(dtype) for _, dtype in taken],
        "state": "completed" if is_over else "scheduled",
        "retired": is_over,
        "thread_id": str(thread),
        "thread_name": next((each.name for each in threading.enumerate() if each.ident == thread), ""),
        "time_created_ns": created,
        "time_discovered_started_ns": None,
        "time_discovered_completed_ns": None,
        "timeout_ms": round(about["options"]._timeout.total_seconds() * 1000),
    } | ({"frames": frames} if with_stack else {})


def _extend(
    trace: dict[str, Any], with_entries: bool | None, with_stacks: bool | None, only_active: bool | None
) -> Any:
    calls = list(_calls)
    for about in (call[0] for call in calls if "name" in call[0]):
        described = {"name": about["name"], "desc": about["desc"], "ranks": str(about["ranks"])}
        trace.setdefault("pg_config", {})[about["name"]] = described
    if with_entries is not False and calls:
        entries = [_entry(number, call, with_stacks is not False) for number, call in enumerate(calls)]
        entries = [entry for entry in entries if not (only_active and entry["retired"])]
        trace["entries"] = sorted([*trace.get("entries", []), *entries], key=lambda entry: entry["time_created_ns"])
    return trace


@functools.cache
def _extend_dumps() -> None:
    dump, dump_json = c10d._dump_fr_trace, c10d._dump_fr_trace_json

    def pickled(includeCollectives: Any = None, includeStackTraces: Any = None, onlyActive: Any = None) -> bytes:
        asked = (includeCollectives, includeStackTraces, onlyActive)
        return pickle.dumps(_extend(pickle.loads(dump(*asked)), *asked))

    def as_json(includeCollectives: Any = None, onlyActive: Any = None) -> bytes:
        trace = json.loads(dump_json(includeCollectives, onlyActive))
        return json.dumps(_extend(trace, includeCollectives, False, onlyActive)).encode()

    c10d._dump_fr_trace, c10d._dump_fr_trace_json = pickled, as_json
