"""A source that knows its shape, and is read by the box."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence
from math import prod

from tensorsmith.base.layout import Layout, Shape, boxes_of_range, unravel
from tensorsmith.base.units import MIB
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.sources.source import Source
from tensorsmith.sources.view import View

_SLAB_BYTES = 4 * MIB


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
        """A view that is a box, with its axes in any order, is read as one. It would be many runs."""
        if layout.is_contiguous:
            self.read_runs((layout.offset,), (layout.size,), out)
            return
        order = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
        if self._box_of(layout.permuted(order)) is None:
            super().gather(layout, out)
        elif box := self._box_of(layout):
            self.read_box(*box, out)
        else:
            self._gather_reordered(layout.permuted(order), out, Layout.row_major(layout.shape).permuted(order))

    def _box_of(self, layout: Layout) -> tuple[Shape, Shape] | None:
        """The corner and the extent, if the view has the elements of a box in their order."""
        if not layout.size or min(layout.strides, default=0) < 0:
            return None
        corner, last = unravel(layout.offset, self.shape), unravel(layout.span[-1], self.shape)
        extent = tuple(end - start + 1 for start, end in zip(corner, last, strict=True))
        is_box = layout.merged() == Layout.row_major(self.shape).box(corner, extent).merged()
        return (corner, extent) if is_box else None

    def _gather_reordered(self, box: Layout, out: memoryview, target: Layout) -> None:
        """A slab at a time, so that the staging buffer stays small."""
        width = self.dtype.block_bytes
        axis = next(axis for axis, length in enumerate(box.shape) if length > 1)
        length = box.shape[axis]
        step = max(1, _SLAB_BYTES * length // (box.size * width))
        for start in range(0, length, step):
            slab, part = (each.narrow(axis, start, min(step, length - start)) for each in (box, target))
            with Scratch(slab.size * width) as staged:
                self.gather(slab, staged)
                kernels.copy(staged, Layout.row_major(slab.shape), out, part, width)
