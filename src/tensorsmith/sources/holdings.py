"""A large Prerequisite stays in memory only while some thread holds it. This says what each thread holds."""

from __future__ import annotations

import threading
from typing import NamedTuple


class Holding(NamedTuple):
    source: object
    keeper: object  # of its value
    nbytes: int


class _Held(NamedTuple):
    of_this_chunk: frozenset[Holding] = frozenset()
    of_the_last: frozenset[Holding] = frozenset()

    def including(self, holding: Holding) -> _Held:
        return _Held(self.of_this_chunk | {holding}, self.of_the_last)


class _Holdings(threading.local):
    held = _Held()

    def bytes_beside(self, source: object) -> int:
        """What this thread's chunk has needed so far, apart from that source."""
        return sum(holding.nbytes for holding in self.held.of_this_chunk if holding.source is not source)

    def release_all(self) -> None:
        """This thread has finished with a tensor."""
        self.held = _Held()

    def release_unused(self) -> None:
        """This thread starts a chunk. The pieces of a stack have values of their own, which would otherwise add up."""
        self.held = _Held(of_the_last=self.held.of_this_chunk)


holdings = _Holdings()
