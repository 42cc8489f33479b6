"""The mosaic: a tensor put together from others."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from tensorsmith.base.layout import Layout, Shape, as_axis
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.array_source import ArraySource
from tensorsmith.sources.deferred import deferred_cast, widened
from tensorsmith.sources.source import Source
from tensorsmith.sources.view import View


class Piece(NamedTuple):
    corner: Shape
    tensor: View


class Mosaic(ArraySource):
    """Pieces of one dtype and rank, which the caller knows to cover the shape exactly once."""

    __slots__ = ("_firsts", "_pieces", "_reaches")

    def __init__(self, dtype: DType, shape: Shape, pieces: Iterable[Piece]) -> None:
        super().__init__(dtype, shape)
        self._pieces = sorted((piece for piece in pieces if piece.tensor.size), key=lambda piece: piece.corner)
        # An index along the first axis, so that a read looks only at the pieces near it.
        self._firsts = [corner[0] for corner, _ in self._pieces if shape]
        self._reaches = list(accumulate((corner[0] + tensor.shape[0] for corner, tensor in self._pieces if shape), max))

    def read_box(self, corner: Shape, extent: Shape, out: memoryview) -> None:
        pieces, width = self._pieces, self.dtype.block_bytes
        if self.shape:
            pieces = pieces[bisect_right(self._reaches, corner[0]) : bisect_left(self._firsts, corner[0] + extent[0])]
        whole = Layout.row_major(extent)
        for origin, tensor in pieces:
            low = list(map(max, corner, origin))
            high = [min(c + e, o + n) for c, e, o, n in zip(corner, extent, origin, tensor.shape, strict=True)]
            shared = [end - start for start, end in zip(low, high, strict=True)]
            if min(shared, default=1) <= 0:
                continue
            view = tensor.layout.box([at - o for at, o in zip(low, origin, strict=True)], shared)
            target = whole.box([at - c for at, c in zip(low, corner, strict=True)], shared)
            if target.is_contiguous:
                tensor.source.gather(view, out[target.offset * width :][: view.size * width])
                continue
            with Scratch(view.size * width) as part:
                tensor.source.gather(view, part)
                kernels.copy(part, Layout.row_major(view.shape), out, target, width)

    @property
    def inputs(self) -> Sequence[Source]:
        return [tensor.source for _, tensor in self._pieces]

    @property
    def footprint(self) -> float:
        return self.dtype.itemsize + max((tensor.source.footprint for _, tensor in self._pieces), default=0)

    def chunk_bytes(self, layout: Layout) -> int:
        budgets = (tensor.source.chunk_bytes(tensor.layout) for _, tensor in self._pieces)
        return max([super().chunk_bytes(layout), *budgets])


def joined(tensors: Sequence[View], axis: int = 0) -> View:
    """A concatenation that happens as the result is read."""
    if not tensors:
        raise ArgumentError("there is nothing to concatenate")
    first = tensors[0]
    axis = as_axis(axis, first.ndim)
    pieces, length = [], 0
    for tensor in tensors:
        if tensor.dtype != first.dtype:
            raise ArgumentError(f"can't concatenate {first.dtype} with {tensor.dtype}. Cast one with astype() first.")
        if tensor.ndim != first.ndim or tensor.layout.narrow(axis, 0, 0).shape != first.layout.narrow(axis, 0, 0).shape:
            raise ArgumentError(f"can't concatenate the shapes {first.shape} and {tensor.shape} along axis {axis}")
        corner = tuple(length if each == axis else 0 for each in range(first.ndim))
        pieces.append(Piece(corner, widened(tensor)))
        length += tensor.shape[axis]
    mosaic = Mosaic(pieces[0].tensor.dtype, first.layout.narrow(axis, 0, length).shape, pieces)
    return deferred_cast(mosaic.view(), first.dtype)
