"""Moving an array from one distribution to another."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from muster import _native
from muster._distribution import Distribution
from muster._errors import InvalidArgument, invalid
from muster._operations import Data


def empty_of(dtype: Any) -> Data:
    """A buffer of no elements, of NumPy's dtype or of torch's."""
    if type(dtype).__module__ == "torch":
        return sys.modules["torch"].empty(0, dtype=dtype)
    import numpy as np  # Slow to import, and the `muster` command has no use for it.

    return np.empty(0, dtype)


@contextlib.contextmanager
def counting_refusal(group: _native.Group) -> Iterator[None]:
    """Surrounds checks of a collective. One that is refused still counts, so that no later one takes its place."""
    try:
        yield
    except InvalidArgument:
        group.count_refusal()
        raise


class Redistribution:
    """Who sends what to whom, worked out once. `Group.plan_redistribution` makes one."""

    __slots__ = ("_group", "_native", "_source", "_target")

    def __init__(
        self, group: _native.Group, target: Distribution, source: Distribution, like: Data, like_name: str
    ) -> None:
        for name, distribution in [("target", target), ("source", source)]:
            if not isinstance(distribution, Distribution):
                raise invalid(name, f"expected a muster.Distribution, not {type(distribution).__name__}")
        self._native = _native.Plan(group, target._native, source._native, like, like_name)
        self._target, self._source, self._group = target, source, group

    def run(self, out: Data | None, x: Data | None) -> None:
        """A collective that fills this rank's part of the target, `out`, from every rank's part of the source, `x`."""
        with counting_refusal(self._group):
            rank = self._group.rank
            buffers = self._target._storage("out", out, rank), self._source._storage("x", x, rank)
        self._native.run(*buffers)
