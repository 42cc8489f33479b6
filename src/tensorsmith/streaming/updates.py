"""The size of a tensor, and that of its change from an earlier one, streamed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.streaming.chunking import Operands
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.scanning import scan


class Update(NamedTuple):
    """The sums and maxima cover the finite values, and the change those that were finite before too.

    Positions are row-major, and count only if there is such a value.
    """

    nans: int = 0
    first_nan: int = 0
    infinities: int = 0
    first_infinity: int = 0
    squares: float = 0.0
    max_abs: float = 0.0
    squared_change: float = 0.0
    max_change: float = 0.0
    max_change_at: int = 0

    def then(self, later: Update) -> Update:
        by_change = later if later.max_change > self.max_change else self
        return Update(
            self.nans + later.nans,
            (self if self.nans else later).first_nan,
            self.infinities + later.infinities,
            (self if self.infinities else later).first_infinity,
            self.squares + later.squares,
            max(self.max_abs, later.max_abs),
            self.squared_change + later.squared_change,
            by_change.max_change,
            by_change.max_change_at,
        )


def follow_chunk(chunk: memoryview, dtype: DType, earlier: memoryview, earlier_dtype: DType, start: int) -> Update:
    """`start` is the position of their first elements."""
    nans, first_nan, infinities, first_infinity, *sizes, changed_at = kernels.follow(
        chunk, dtype, earlier, earlier_dtype
    )
    return Update._make((nans, start + first_nan, infinities, start + first_infinity, *sizes, start + changed_at))


def follow(items: Sequence[Operands], executor: Executor) -> list[Update]:
    """Either all items are a tensor and its earlier self, or all are a tensor alone, which then has no change."""

    def measure(number: int, start: int, chunks: Sequence[memoryview]) -> Update:
        tensors = items[number]
        return follow_chunk(chunks[0], tensors[0].dtype, chunks[-1], tensors[-1].dtype, start)

    return [result or Update() for result in scan(items, measure, Update.then, executor)]
