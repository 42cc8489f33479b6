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
from tensorsmith.sources.prerequisite import holder
from tensorsmith.sources.source import CHUNK_BYTES, WIDE_CHUNK_BYTES, Source
from tensorsmith.sources.view import View, tie_key

_MOST_HELD_BYTES = 32 * MIB  # a LoRA's A of rank 256 fits, for inputs of up to 32,768 features
_SLAB_BYTES = 2 * MIB


class Product(ArraySource):
    """The factors have its dtype. Each element is summed from its first term to its last, whatever the box."""

    __slots__ = ("_held", "_left", "_right")

    def __init__(self, left: View, right: View) -> None:
        super().__init__(left.dtype, (left.shape[0], right.shape[1]))
        has_many_chunks = self.dtype.nbytes(self.shape[0] * self.shape[1]) > CHUNK_BYTES // 2
        self._left, self._right = left, right
        self._held = holder(right) if has_many_chunks and 0 < right.nbytes <= _MOST_HELD_BYTES else None

    def read_box(self, corner: Shape, extent: Shape, out: memoryview) -> None:
        left, right, nbytes = self._left, self._right, self.dtype.nbytes
        (top, column), (rows, columns), depth = corner, extent, left.shape[1]
        if not depth:
            out[:] = bytes(len(out))
        whole = self._held.value() if self._held else None
        step = max(1, _SLAB_BYTES // nbytes(max(rows, 0 if whole else columns)))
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
