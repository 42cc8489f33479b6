"""The mosaic: a tensor put together from others."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from tensorsmith.base.layout import Layout, Shape, as_axis
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.array_source import ArraySource
from tensorsmith.sources.cast import Rounded
from tensorsmith.sources.deferred import deferred_cast, rounded, unrounded, widened
from tensorsmith.sources.reinterpreted import as_blocks, reinterpreted
from tensorsmith.sources.source import Source, inherited
from tensorsmith.sources.view import View


class Piece(NamedTuple):
    corner: Shape
    tensor: View


class _Arrangement(NamedTuple):
    """Where the pieces go, in the order of their corners. Tensors that were cut alike share one."""

    corners: tuple[Shape, ...]
    layouts: tuple[Layout, ...]
    # An index along the first axis, so that a read looks only at the pieces near it.
    firsts: list[int]
    reaches: list[int]

    def near(self, corner: Shape, extent: Shape) -> range:
        """The numbers of the pieces that may overlap a box."""
        if not corner:
            return range(len(self.corners))
        return range(bisect_right(self.reaches, corner[0]), bisect_left(self.firsts, corner[0] + extent[0]))


@lru_cache(maxsize=64)
def _arrangement(corners: tuple[Shape, ...], layouts: tuple[Layout, ...]) -> _Arrangement:
    firsts = [corner[0] for corner in corners if corner]
    ends = (first + layout.shape[0] for first, layout in zip(firsts, layouts, strict=False))
    return _Arrangement(corners, layouts, firsts, list(accumulate(ends, max)))


class Mosaic(ArraySource):
    """Pieces of one dtype and rank, which the caller knows to cover the shape exactly once."""

    __slots__ = ("_arrangement", "_sources")

    def __init__(self, dtype: DType, shape: Shape, pieces: Iterable[Piece]) -> None:
        super().__init__(dtype, shape)
        kept = sorted((piece for piece in pieces if 0 not in piece.tensor.layout.shape), key=attrgetter("corner"))
        self._sources = tuple([piece.tensor.source for piece in kept])
        corners = tuple([piece.corner for piece in kept])
        self._arrangement = _arrangement(corners, tuple([piece.tensor.layout for piece in kept]))
        self.part = next((inherited(source.part) for source in self._sources if source.part), None)

    def read_box(self, corner: Shape, extent: Shape, out: memoryview) -> None:
        arrangement, width = self._arrangement, self.dtype.block_bytes
        whole = Layout.row_major(extent)
        for number in arrangement.near(corner, extent):
            source, origin, layout = self._sources[number], arrangement.corners[number], arrangement.layouts[number]
            low = list(map(max, corner, origin))
            high = [min(c + e, o + n) for c, e, o, n in zip(corner, extent, origin, layout.shape, strict=True)]
            shared = [end - start for start, end in zip(low, high, strict=True)]
            if min(shared, default=1) <= 0:
                continue
            view = layout.box([at - o for at, o in zip(low, origin, strict=True)], shared)
            target = whole.box([at - c for at, c in zip(low, corner, strict=True)], shared)
            if target.is_contiguous:
                source.gather(view, out[target.offset * width :][: view.size * width])
                continue
            with Scratch(view.size * width) as part:
                source.gather(view, part)
                kernels.copy(part, Layout.row_major(view.shape), out, target, width)

    @property
    def inputs(self) -> Sequence[Source]:
        return self._sources

    @property
    def identity(self) -> Hashable:
        arrangement = self._arrangement
        return self.dtype.name, arrangement.corners, arrangement.layouts, *[source.identity for source in self._sources]

    @property
    def footprint(self) -> float:
        of_a_piece = max([source.footprint for source in self._sources], default=self.dtype.itemsize)
        # Pieces that are cut only along the first axis are read straight into their places.
        is_direct = not any(any(corner[1:]) for corner in self._arrangement.corners)
        return of_a_piece if is_direct else of_a_piece + self.dtype.itemsize

    def chunk_bytes(self, layout: Layout) -> int:
        pieces = zip(self._sources, self._arrangement.layouts, strict=True)
        return max([super().chunk_bytes(layout), *(source.chunk_bytes(view) for source, view in pieces)])


def joined(tensors: Sequence[View], axis: int = 0) -> View:
    """A concatenation that happens as the result is read."""
    if not tensors:
        raise ArgumentError("there is nothing to concatenate")
    first = tensors[0]
    axis = as_axis(axis, first.ndim)
    for tensor in tensors:
        if tensor.dtype != first.dtype:
            raise ArgumentError(f"can't join {first.dtype} with {tensor.dtype}. Cast one with astype() first.")
        if tensor.ndim != first.ndim or tensor.layout.narrow(axis, 0, 0).shape != first.layout.narrow(axis, 0, 0).shape:
            raise ArgumentError(f"can't concatenate the shapes {first.shape} and {tensor.shape} along axis {axis}")
    if any(isinstance(tensor.source, Rounded) for tensor in tensors):
        results = list(map(unrounded, tensors))
        widest = max((result.dtype for result in results), key=attrgetter("itemsize"))
        return rounded(_along(axis, [deferred_cast(result, widest) for result in results]), first.dtype)
    if first.dtype.kind != "quantized":
        return deferred_cast(_along(axis, list(map(widened, tensors))), first.dtype)
    blocks = _along(axis, list(map(as_blocks, tensors)))  # decoding and quantising again would change the values
    return reinterpreted(blocks, first.dtype)


def _along(axis: int, tensors: Sequence[View]) -> View:
    pieces, length = [], 0
    for tensor in tensors:
        pieces.append(Piece(tuple(length if each == axis else 0 for each in range(tensor.ndim)), tensor))
        length += tensor.shape[axis]
    return Mosaic(tensors[0].dtype, tensors[0].layout.narrow(axis, 0, length).shape, pieces).view()


def stacked(tensors: Sequence[View], axis: int = 0) -> View:
    """As `joined`, along a new axis."""
    if not tensors:
        raise ArgumentError("there is nothing to stack")
    first = tensors[0]
    if others := [tensor.shape for tensor in tensors if tensor.shape != first.shape]:
        raise ArgumentError(f"can't stack the shapes {first.shape} and {others[0]}")
    index = (*[slice(None)] * as_axis(axis, first.ndim + 1), None)
    return joined([tensor[index] for tensor in tensors], axis)
