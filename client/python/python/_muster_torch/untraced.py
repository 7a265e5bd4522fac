"""Keeps `torch.compile` out of the backend. It would trace any Python that runs under it, but not a C++ backend."""

import inspect
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

T = TypeVar("T")


def untraced(subject: T) -> T:
    """Marks a function, or a class's methods, and all that they call.

    Unlike `torch.compiler.disable` it costs nothing at a call, and does not take seconds to import the compiler.
    """
    members: list[Any] = list(vars(subject).values()) if inspect.isclass(subject) else [subject]
    for member in members:
        if inspect.isfunction(function := getattr(member, "fget", member)):
            set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
            function.__dict__["_torchdynamo_disable"] = True
    return subject
