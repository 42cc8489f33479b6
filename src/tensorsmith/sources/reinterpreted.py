"""The same bytes, as another dtype."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from tensorsmith.base.layout import Layout
from tensorsmith.dtype import DType
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.rearranged import Rearranged
from tensorsmith.sources.source import Derived
from tensorsmith.sources.view import AnyView, label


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


def as_blocks(tensor: AnyView) -> AnyView:
    """With one opaque element for each block."""
    dtype = tensor.dtype
    if tensor.shape[-1] % dtype.block_size:
        raise ArgumentError(f"the rows of {label(tensor)} end inside blocks of {dtype}. Cast it with astype() first.")
    return reinterpreted(tensor, DType(f"{dtype} block", "opaque", dtype.block_bytes))
