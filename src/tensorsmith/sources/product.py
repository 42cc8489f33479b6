"""The product of two matrices, computed a box at a time."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tensorsmith.base.layout import Layout, Shape
from tensorsmith.base.units import MIB
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.sources.array_source import ArraySource
from tensorsmith.sources.deferred import deferred_cast, unrounded
from tensorsmith.sources.expression import working_dtype
from tensorsmith.sources.holdings import holdings
from tensorsmith.sources.prerequisite import holder
from tensorsmith.sources.source import CHUNK_BYTES, WIDE_CHUNK_BYTES, Source
from tensorsmith.sources.view import View, tie_key

_MOST_HELD_BYTES = 32 * MIB  # a LoRA's A of rank 256 fits, for inputs of up to 32,768 features
_MOST_HELD_TOGETHER = 48 * MIB  # by the products in one chunk
_SLAB_BYTES = 2 * MIB


def _has_room(held: Source, factor: View) -> bool:
    return holdings.bytes_beside(held) + factor.nbytes <= _MOST_HELD_TOGETHER


class Product(ArraySource):
    """The factors have its dtype. A float is summed from its first term to its last, whatever the box."""

    __slots__ = ("_held_left", "_held_right", "_left", "_right")

    def __init__(self, left: View, right: View) -> None:
        super().__init__(left.dtype, (left.shape[0], right.shape[1]))
        self._left, self._right = left, right
        has_many_chunks = self.dtype.nbytes(self.shape[0] * self.shape[1]) > CHUNK_BYTES // 2
        is_read_again = has_many_chunks or left.nbytes > _SLAB_BYTES
        self._held_right = holder(right) if is_read_again and 0 < right.nbytes <= _MOST_HELD_BYTES else None
        # Reading a few of its rows for each chunk costs more, in Python.
        self._held_left = holder(left) if has_many_chunks and 0 < left.nbytes <= _SLAB_BYTES else None

    def _whole_right(self) -> memoryview | None:
        held = self._held_right
        return held.value() if held and _has_room(held, self._right) else None

    def _cheapest_left(self) -> View:
        held = self._held_left
        return View(held, Layout.row_major(self._left.shape)) if held and _has_room(held, self._left) else self._left

    def read_box(self, corner: Shape, extent: Shape, out: memoryview) -> None:
        if not self._left.size:
            out[:] = bytes(len(out))
            return
        (top, column), (rows, columns) = corner, extent
        most_rows, row_bytes = self._band_height(rows, columns), self.dtype.nbytes(columns)
        for first in range(0, rows, most_rows):
            count = min(most_rows, rows - first)
            self._read_band((top + first, column), (count, columns), out[first * row_bytes :][: count * row_bytes])

    def _band_height(self, rows: int, columns: int) -> int:
        """Slabs that cut across many stored rows are many short reads. But each band reads the right factor again."""
        if self._left.layout.is_transposed:
            return rows
        return max(columns, _SLAB_BYTES // self.dtype.nbytes(self._left.shape[1]))

    def _read_band(self, corner: Shape, extent: Shape, out: memoryview) -> None:
        whole = self._whole_right()  # first, since it saves the most
        left, right, nbytes = self._cheapest_left(), self._right, self.dtype.nbytes
        (top, column), (rows, columns), depth = corner, extent, left.shape[1]
        step = max(1, _SLAB_BYTES // nbytes(rows if whole else max(rows, columns)))
        for first in range(0, depth, step):
            terms = min(step, depth - first)
            with Scratch(nbytes(rows * terms)) as factors, Scratch(0 if whole else nbytes(terms * columns)) as slab:
                left.source.gather(left.layout.box((top, first), (rows, terms)), factors)
                if whole:
                    pitch = self.shape[1]
                    self._multiply(factors, whole[nbytes(first * pitch + column) :], pitch, out, rows, first > 0)
                else:
                    right.source.gather(right.layout.box((first, column), (terms, columns)), slab)
                    self._multiply(factors, slab, columns, out, rows, first > 0)

    def _multiply(
        self, left: memoryview, right: memoryview, pitch: int, out: memoryview, rows: int, adds: bool
    ) -> None:
        """The rows of `right` are `pitch` elements apart."""
        if self.dtype.is_floating_point:
            kernels.multiply(left, right, pitch, out, rows, self.dtype.name, adds)
            return
        import numpy

        dtype = self.dtype.numpy()
        factors, result = (numpy.frombuffer(each, dtype).reshape(rows, -1) for each in (left, out))
        shape, strides = (factors.shape[1], result.shape[1]), (pitch * dtype.itemsize, dtype.itemsize)
        # Unlike BLAS, einsum sums in one order on every machine.
        terms = numpy.einsum("ik,kj->ij", factors, numpy.ndarray(shape, dtype, right, strides=strides))
        result[...] = result + terms if adds else terms

    @property
    def inputs(self) -> Sequence[Source]:
        return self._left.source, self._right.source

    @property
    def identity(self) -> Hashable:
        return Product, tie_key(self._left), tie_key(self._right)

    @property
    def footprint(self) -> float:
        """Each factor is read in slabs of a bounded size, but a LoRA's are a small fraction of their product."""
        depth, (rows, columns) = self._left.shape[1], self.shape
        left, right = self._left.source.footprint / max(1, columns), self._right.source.footprint / max(1, rows)
        return self.dtype.itemsize + min(self.dtype.itemsize, depth * (left + right))

    def chunk_bytes(self, layout: Layout) -> int:
        """A large right factor is read again for every chunk."""
        return WIDE_CHUNK_BYTES if self._right.nbytes > _MOST_HELD_BYTES else super().chunk_bytes(layout)


def product(left: View, right: View, dtype: DType | None = None) -> View:
    """Of matrices that match. It is in float32, or in float64 if one of them is, unless a dtype is given."""
    left, right = unrounded(left), unrounded(right)
    dtype = dtype or working_dtype([left, right])
    return Product(deferred_cast(left, dtype), deferred_cast(right, dtype)).view()


def held_if_vector(result: View) -> View:
    """Broadcast to a large tensor, `vector @ matrix` would otherwise read the whole matrix for every chunk."""
    is_short_vector = 1 in result.shape and 0 < result.nbytes <= CHUNK_BYTES
    return View(holder(result), result.layout) if is_short_vector else result
