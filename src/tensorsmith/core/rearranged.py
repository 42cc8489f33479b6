"""A view's elements in a new order, for what strides can't express: some reshapes, and picked rows."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate

from tensorsmith.core.source import Derived, Source
from tensorsmith.layout import Layout


class Rearranged(Derived):
    """Ranges of a view's row-major positions, end to end."""

    __slots__ = ("_counts", "_ends", "_starts", "_view")

    def __init__(self, inner: Source, view: Layout, starts: list[int], counts: list[int]) -> None:
        super().__init__(inner, inner.dtype)
        self._view = view
        self._starts, self._counts = starts, counts
        self._ends = list(accumulate(counts))

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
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
        if self._view.is_contiguous:
            self.inner.read_runs([self._view.offset + start for start in inner_starts], inner_counts, out)
            return
        for start, count in zip(inner_starts, inner_counts, strict=True):
            nbytes = self.dtype.nbytes(count)
            self.inner.read_range(self._view, start, start + count, out[:nbytes])
            out = out[nbytes:]

    @property
    def footprint(self) -> float:
        return self.inner.footprint

    def chunk_bytes(self, layout: Layout) -> int:
        return max(self.inner.chunk_bytes(self._view), self.inner.chunk_bytes(layout))
