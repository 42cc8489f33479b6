"""The same bytes, as another dtype."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tensorsmith.base.layout import Layout, Shape
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.computed import Operand, Output, computed
from tensorsmith.sources.rearranged import Rearranged
from tensorsmith.sources.source import Derived
from tensorsmith.sources.view import AnyView, View, label


class _Reinterpreted(Derived):
    """Each of its blocks is one block of the inner source."""

    __slots__ = ()

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        own, inner = self.dtype.block_size, self.inner.dtype.block_size
        self.inner.read_runs([n // own * inner for n in starts], [n // own * inner for n in counts], out)

    @property
    def identity(self) -> Hashable:
        return _Reinterpreted, self.inner.identity, self.dtype.name


def reinterpreted(tensor: AnyView, dtype: DType) -> AnyView:
    """The two dtypes' blocks have as many bytes. The last axis changes by the elements that they have."""
    assert dtype.block_bytes == tensor.dtype.block_bytes
    shape = (*tensor.shape[:-1], *(n // tensor.dtype.block_size * dtype.block_size for n in tensor.shape[-1:]))
    in_order = Rearranged(tensor.source, tensor.layout, [0], [tensor.size])
    return type(tensor)(_Reinterpreted(in_order, dtype), Layout.row_major(shape), tensor.name)


def _copy(extent: Shape, operands: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
    outputs[0][:] = operands[0]


def as_pairs(tensor: View) -> View:
    """Complex numbers as floats, on a new last axis of two."""
    tile, dtype = (1,) * tensor.ndim, DTYPES[f"float{4 * tensor.dtype.block_bytes}"]
    return computed(_copy, [Operand(tensor[..., None], (*tile, 1))], Output(dtype, (*tensor.shape, 2), (*tile, 2)))[0]


def as_complex(pairs: View) -> View:
    """From float32 or float64."""
    tile, dtype = (1,) * (pairs.ndim - 1), DTYPES[f"complex{16 * pairs.dtype.block_bytes}"]
    return computed(_copy, [Operand(pairs, (*tile, 2))], Output(dtype, (*pairs.shape[:-1], 1), (*tile, 1)))[0][..., 0]


def as_blocks(tensor: AnyView) -> AnyView:
    """With one opaque element for each block."""
    dtype = tensor.dtype
    if tensor.shape[-1] % dtype.block_size:
        raise ArgumentError(f"the rows of {label(tensor)} end inside blocks of {dtype}. Cast it with astype() first.")
    return reinterpreted(tensor, DType(f"{dtype} block", "opaque", dtype.block_bytes))
