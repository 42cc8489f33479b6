"""Short-lived host buffers. A thread reuses its own, which are then already in its cache."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from tensorsmith.base.units import MIB
from tensorsmith.storage import system

_SMALL_BYTES = 4 * MIB  # only the pages that are touched cost memory


class _SmallBuffers(threading.local):
    def __init__(self) -> None:
        self.free: list[memoryview] = []


class _LargeBuffers:
    """Too large to keep for good, or for each thread. But zeroing new ones takes as long as filling them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.free: list[memoryview] = []
        self.keepers = 0

    def take(self, nbytes: int) -> memoryview:
        with self.lock:
            for position, buffer in enumerate(self.free):
                if nbytes <= len(buffer) <= nbytes + nbytes // 4:
                    return self.free.pop(position)
            self.free.clear()  # so that sizes which are no longer wanted don't add up
        return system.allocate_pages(nbytes, huge=True)

    def give_back(self, buffer: memoryview) -> None:
        with self.lock:
            if self.keepers:
                self.free.append(buffer)


_small, _large = _SmallBuffers(), _LargeBuffers()


@contextmanager
def keeping_large_buffers() -> Iterator[None]:
    with _large.lock:
        _large.keepers += 1
    try:
        yield
    finally:
        with _large.lock:
            _large.keepers -= 1
            _large.free.clear()


class Scratch:
    """A context that lends `nbytes` with arbitrary contents."""

    __slots__ = ("_buffer", "_nbytes")

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._buffer: memoryview | None = None

    def __enter__(self) -> memoryview:
        if self._nbytes > _SMALL_BYTES:
            self._buffer = _large.take(self._nbytes)
        else:
            free = _small.free
            self._buffer = free.pop() if free else system.allocate_pages(_SMALL_BYTES, huge=False)
        return self._buffer[: self._nbytes]

    def __exit__(self, *_: object) -> None:
        if self._buffer is not None:
            (_large.give_back if self._nbytes > _SMALL_BYTES else _small.free.append)(self._buffer)
