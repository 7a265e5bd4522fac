"""The PyTorch backend "muster".

Every `import torch` calls `register`, so this file imports nothing until a group is made.
"""

from collections.abc import KeysView
from typing import Any


class _Plugins(dict[str, Any]):
    """PyTorch 2.13's table of backends, in which Muster can be looked up but is not listed.

    With any backend listed, that release gives a group such as "cpu:gloo" no default backend.
    """

    def keys(self) -> KeysView[str]:  # type: ignore[override]
        return {name: None for name in self if name != "MUSTER"}.keys()


def register() -> None:
    """Makes the backend known to torch.distributed. Never raises, since that would break `import torch`."""
    try:
        import torch.distributed as dist

        if dist.is_available():
            if torch_release() < (2, 14):
                dist.Backend._plugins = _Plugins(dist.Backend._plugins)
            dist.Backend.register_backend("muster", _create, extended_api=True, devices=["cpu"])
    except Exception as error:
        import logging

        logging.getLogger("muster").warning("this PyTorch cannot register the muster backend: %s", error)


def torch_release() -> tuple[int, ...]:
    from torch.version import __version__

    return tuple(map(int, __version__.split(".")[:2]))


def _create(options: object, _backend_options: object) -> object:
    import sys

    from _muster_torch import backend

    backend.prepare()
    if getattr(options, "enable_reconfigure", False):
        from _muster_torch import reconfiguring

        return reconfiguring.create(options, sys._getframe(1).f_locals)
    if torch_release() >= (2, 16):
        return backend.create(options)

    from _muster_torch.older import process_group

    # These releases do not tell a backend what else the group has, but their caller knows.
    return process_group.create(backend.create(options), sys._getframe(1).f_locals)
