"""Short-lived host buffers. A thread reuses its own, which are then already in its cache."""

import threading

from tensorsmith.storage import system
from tensorsmith.units import MIB

_POOLED_BYTES = 4 * MIB  # only the pages that are touched cost memory


class _Pool(threading.local):
    def __init__(self) -> None:
        self.free: list[memoryview] = []


_pool = _Pool()


class Scratch:
    """A context that lends `nbytes` with arbitrary contents."""

    __slots__ = ("_nbytes", "_pooled")

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._pooled: memoryview | None = None

    def __enter__(self) -> memoryview:
        if self._nbytes > _POOLED_BYTES:
            return system.allocate_pages(self._nbytes, huge=True)
        free = _pool.free
        self._pooled = free.pop() if free else system.allocate_pages(_POOLED_BYTES, huge=False)
        return self._pooled[: self._nbytes]

    def __exit__(self, *_: object) -> None:
        if self._pooled is not None:
            _pool.free.append(self._pooled)
