"""The threads that wait for one value. The first computes it, and the others take shares of its passes.

So no thread is started, and none idles.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from tensorsmith.base.units import MIB
from tensorsmith.engines.scratch import Scratch
from tensorsmith.sources.holdings import holdings
from tensorsmith.sources.view import View

Partial = TypeVar("Partial")

_MOST_CHUNK_BYTES = 3 * MIB  # 16 threads may take part, and each keeps its buffers
_CHUNKS_IN_A_SHARE = 2


def _chunk_length(tensors: Sequence[View]) -> int:
    """Whole rows, if they fit."""
    budget = min(_MOST_CHUNK_BYTES, max(tensor.source.chunk_bytes(tensor.layout) for tensor in tensors))
    most = max(1, int(budget / sum(tensor.source.footprint for tensor in tensors)))
    row = max((1, *tensors[0].shape[-1:]))
    return most if most < row else most - most % row


class Team:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._is_led = False
        self._waiting: deque[Callable[[], None]] = deque()  # shares
        self._unfinished = 0
        self._value: memoryview | None = None
        self._error: BaseException | None = None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def outcome(self, compute: Callable[[], memoryview]) -> memoryview:
        """What `compute` gives on the first thread to ask."""
        try:
            with self._changed:
                is_first, self._is_led = not self._is_led, True
            if is_first:
                self._value = compute()
            self._work_until(lambda: self._value is not None)
        except BaseException as error:
            self._error = self._error or error
            raise
        finally:
            with self._changed:
                self._changed.notify_all()
        assert self._value is not None
        return self._value

    def _work_until(self, is_done: Callable[[], bool]) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._error or self._waiting or is_done())
                if self._error:
                    raise self._error
                if not self._waiting:
                    return
                share = self._waiting.popleft()
            share()
            with self._changed:
                self._unfinished -= 1
                if not self._unfinished:
                    self._changed.notify_all()

    def over_chunks(self, tensors: Sequence[View], work: Callable[[int, int], Partial]) -> list[Partial]:
        """`work(start, stop)` for each chunk, in order. The cuts depend on the tensors alone."""
        size, step = max(tensor.size for tensor in tensors), _chunk_length(tensors)
        starts = range(0, size, step)
        partials: dict[int, Partial] = {}

        def perform(share: range) -> None:
            for start in share:
                holdings.release_unused()
                partials[start] = work(start, min(size, start + step))

        is_stream = any(tensor.source.sequential for tensor in tensors)
        most = max(1, len(starts)) if is_stream else _CHUNKS_IN_A_SHARE
        with self._changed:
            self._waiting += [partial(perform, starts[at : at + most]) for at in range(0, len(starts), most)]
            self._unfinished = len(self._waiting)
            self._changed.notify_all()
        self._work_until(lambda: not self._unfinished)
        return [partials[start] for start in starts]

    def scan(self, tensors: Sequence[View], of_chunks: Callable[..., Partial]) -> list[Partial]:
        """`of_chunks(one of each tensor)`. They have one size, except that a single element goes with every chunk."""

        def work(start: int, stop: int) -> Partial:
            with ExitStack() as stack:
                chunks = []
                for tensor in tensors:
                    first, end = (0, 1) if tensor.size == 1 else (start, stop)
                    chunks.append(stack.enter_context(Scratch(tensor.dtype.nbytes(end - first))))
                    tensor.source.read_range(tensor.layout, first, end, chunks[-1])
                return of_chunks(*chunks)

        return self.over_chunks(tensors, work)
