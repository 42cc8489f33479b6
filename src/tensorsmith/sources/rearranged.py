"""A view's elements in a new order, for what strides can't express: some reshapes, and picked rows."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate

from tensorsmith.base.layout import Layout
from tensorsmith.engines.base import Block, Engine
from tensorsmith.sources.memory import Memory
from tensorsmith.sources.source import Derived, Source


class Rearranged(Derived):
    """Ranges of a view's row-major positions, end to end."""

    __slots__ = ("_counts", "_ends", "_starts", "_view")

    def __init__(self, inner: Source, view: Layout, starts: list[int], counts: list[int]) -> None:
        super().__init__(inner, inner.dtype)
        self._view = view
        self._starts, self._counts = starts, counts
        self._ends = list(accumulate(counts))

    def _inner_runs(self, starts: Sequence[int], counts: Sequence[int]) -> tuple[list[int], list[int]]:
        """As row-major positions of the view."""
        inner_starts: list[int] = []
        inner_counts: list[int] = []
        for start, count in zip(starts, counts, strict=True):
            if not count:
                continue
            first, last = bisect_right(self._ends, start), bisect_left(self._ends, start + count)
            at, skipped = len(inner_starts), start - (self._ends[first] - self._counts[first])
            inner_starts += self._starts[first : last + 1]
            inner_counts += self._counts[first : last + 1]
            inner_starts[at] += skipped
            inner_counts[at] -= skipped
            inner_counts[-1] -= self._ends[last] - (start + count)
        return inner_starts, inner_counts

    def _parts(self, starts: list[int], counts: list[int], out: Block) -> Iterator[tuple[int, int, Block]]:
        for start, count in zip(starts, counts, strict=True):
            nbytes = self.dtype.nbytes(count)
            yield start, start + count, out[:nbytes]
            out = out[nbytes:]

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        starts, counts = self._inner_runs(starts, counts)
        if self._view.is_contiguous:
            self.inner.read_runs([self._view.offset + start for start in starts], counts, out)
            return
        for start, stop, part in self._parts(starts, counts, out):
            self.inner.read_range(self._view, start, stop, part)

    def is_on(self, engine: Engine) -> bool:
        return self.inner.is_on(engine)

    def send(self, layout: Layout, start: int, stop: int, engine: Engine, out: Block) -> None:
        if not (layout.is_contiguous and self.is_on(engine)):
            super().send(layout, start, stop, engine, out)
            return
        starts, counts = self._inner_runs([layout.offset + start], [stop - start])
        if isinstance(self.inner, Memory) and self._view.is_contiguous:
            self.inner.copy_runs([self._view.offset + each for each in starts], counts, out)
            return
        for first, end, part in self._parts(starts, counts, out):
            self.inner.send(self._view, first, end, engine, part)

    @property
    def identity(self) -> Hashable:
        return self.inner.identity, self._view, tuple(self._starts), tuple(self._counts)

    def chunk_bytes(self, layout: Layout) -> int:
        return max(self.inner.chunk_bytes(self._view), self.inner.chunk_bytes(layout))
