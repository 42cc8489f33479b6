"""A few pinned host buffers. Transfers from them don't block, so the next chunk is read meanwhile."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import numpy

from tensorsmith.base.units import MIB

BUFFER_BYTES = 4 * MIB
_BUFFERS = 8


class PinnedBuffers:
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy
        # Each is (pinned memory or None until first needed, the event of the last transfer that used it).
        self._free: SimpleQueue[tuple[Any, Any]] = SimpleQueue()
        for _ in range(_BUFFERS):
            self._free.put((None, None))

    @contextmanager
    def lend(self, nbytes: int, stream: Any) -> Iterator[tuple[int, memoryview]]:
        """The address and bytes of a buffer. It is lent again only once what was queued meanwhile is done."""
        pinned, event = self._free.get()
        try:
            if event is not None:
                event.synchronize()
            if pinned is None:
                pinned = self._cupy.cuda.alloc_pinned_memory(BUFFER_BYTES)
            yield pinned.ptr, numpy.frombuffer(pinned, numpy.uint8, BUFFER_BYTES).data[:nbytes]
        finally:
            try:
                event = stream.record(self._cupy.cuda.Event(disable_timing=True))
            finally:
                self._free.put((pinned, event))
