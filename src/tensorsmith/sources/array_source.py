"""A source that knows its shape, and is read by the box."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from math import prod

from tensorsmith.base.layout import Layout, Shape, boxes_of_range, unravel
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.sources.source import Source
from tensorsmith.sources.view import View


class ArraySource(Source):
    """The elements of an n-dimensional array, in row-major order. Its dtype is never packed."""

    __slots__ = ("shape",)

    def __init__(self, dtype: DType, shape: Shape) -> None:
        Source.__init__(self, dtype)
        self.shape = shape

    def view(self) -> View:
        return View(self, Layout.row_major(self.shape))

    @abstractmethod
    def read_box(self, corner: Shape, extent: Shape, out: memoryview) -> None:
        """Fill `out` with a box that isn't empty, in row-major order."""

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        for start, count in zip(starts, counts, strict=True):
            for corner, extent in boxes_of_range(self.shape, start, start + count):
                nbytes = self.dtype.nbytes(prod(extent))
                self.read_box(corner, extent, out[:nbytes])
                out = out[nbytes:]

    def gather(self, layout: Layout, out: memoryview) -> None:
        """A view that is a box with its axes in any order is one read, where it would be many runs."""
        if layout.size and min(layout.strides, default=0) >= 0:
            corner, last = unravel(layout.offset, self.shape), unravel(layout.span[-1], self.shape)
            extent = tuple(end - start + 1 for start, end in zip(corner, last, strict=True))
            order = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
            in_storage_order = layout.permuted(order)
            if in_storage_order.merged() == Layout.row_major(self.shape).box(corner, extent).merged():
                staged = Layout.row_major(in_storage_order.shape).permuted([order.index(n) for n in range(len(order))])
                with Scratch(len(out)) as box:
                    self.read_box(corner, extent, box)
                    kernels.copy(box, staged, out, Layout.row_major(layout.shape), self.dtype.block_bytes)
                return
        super().gather(layout, out)
