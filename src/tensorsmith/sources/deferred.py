"""Tensors whose reordering or cast happens only as they are read."""

from __future__ import annotations

from tensorsmith.base import indexing
from tensorsmith.base.layout import Layout, Shape
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.cast import Cast, Overflow, Rounded
from tensorsmith.sources.rearranged import Rearranged
from tensorsmith.sources.source import Source
from tensorsmith.sources.view import AnyView, View, label, view_of


def _in_order(tensor: View) -> Source:
    """A source of the tensor's elements in row-major order."""
    return Rearranged(tensor.source, tensor.layout, [0], [tensor.size])


def deferred_reshape(tensor: AnyView, shape: Shape) -> AnyView:
    """A view, or else a reordering that happens as the result is read."""
    if (layout := indexing.reshaped(tensor.layout, shape)) is not None:
        return view_of(tensor, layout)
    return rearranged(tensor, [0], [tensor.size], shape)


def rearranged(tensor: AnyView, starts: list[int], counts: list[int], shape: Shape) -> AnyView:
    """Ranges of its row-major positions, end to end. A result's rounding stays its last step."""
    if isinstance(tensor.source, Rounded):
        return rounded(rearranged(unrounded(tensor), starts, counts, shape), tensor.dtype)
    return type(tensor)(Rearranged(tensor.source, tensor.layout, starts, counts), Layout.row_major(shape), tensor.name)


def unpaired(source: Source, blocks: Layout) -> View:
    """From a layout that counts blocks, as torch's does for float4, to one that counts elements on the last axis."""
    size = source.dtype.block_size
    if size == 1:
        return View(source, blocks)
    strides = (*(size * stride for stride in blocks.strides), 1)
    tensor = View(source, Layout((*blocks.shape, size), strides, size * blocks.offset))
    return deferred_reshape(tensor, (*blocks.shape[:-1], size * blocks.shape[-1])) if blocks.shape else tensor


def deferred_cast(tensor: AnyView, dtype: DType, overflow: Overflow = "error") -> AnyView:
    """A cast that happens as the result is read, even in memory."""
    if dtype.name == tensor.source.dtype.name:
        return type(tensor)(tensor.source, tensor.layout, tensor.name)
    if dtype.block_size > 1:
        if tensor.size % dtype.block_size:
            raise ArgumentError(
                f"{label(tensor)} has {tensor.size:,} elements, but {dtype} packs them {dtype.block_size} to a block"
            )
        # Blocks are made of neighbours in the result, and count from its start.
        tensor = type(tensor)(_in_order(tensor), Layout.row_major(tensor.shape), tensor.name, tensor.history)
    source = Cast(tensor.source, dtype, overflow, tensor.name)
    return type(tensor)(source, tensor.layout, tensor.name, tensor.history)


def widened(tensor: AnyView) -> AnyView:
    """A new handle on the same values in which any view is possible: packed ones are read as float32."""
    return deferred_cast(tensor, DTYPES["float32"] if tensor.dtype.block_size > 1 else tensor.dtype)


def rounded(result: AnyView, dtype: DType, overflow: Overflow = "error") -> AnyView:
    """The result of arithmetic, in the dtype that it is to have."""
    is_exact = dtype.name == result.dtype.name
    source = result.source if is_exact else Rounded(result.source, dtype, overflow, result.name)
    return type(result)(source, result.layout, result.name, result.history)


def unrounded(tensor: AnyView) -> AnyView:
    """The result of arithmetic as it was computed. Any other tensor as it is."""
    if not isinstance(tensor.source, Rounded):
        return tensor
    return type(tensor)(tensor.source.inner, tensor.layout, tensor.name, tensor.history)


def requested_cast(tensor: AnyView, dtype: DType, overflow: Overflow = "error") -> AnyView:
    """As `deferred_cast`, in place of the rounding of a result. Quantising starts from the rounded values."""
    return deferred_cast(unrounded(tensor) if dtype.block_size == 1 else tensor, dtype, overflow)
