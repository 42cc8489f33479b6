"""Tensors from other data, and from each other."""

from __future__ import annotations

from collections.abc import Iterable

from tensorsmith.base.layout import ShapeLike
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DTypeLike
from tensorsmith.exchange.intake import as_view
from tensorsmith.sources.cast import Overflow
from tensorsmith.sources.mosaic import joined
from tensorsmith.streaming.reading import materialized


def asarray(
    data: object,
    dtype: DTypeLike | None = None,
    *,
    shape: ShapeLike | None = None,
    overflow: Overflow = "error",
) -> Tensor:
    """A tensor from nested lists, a number, a buffer or another library's array.

    It shares memory with `data` unless a cast or a reshape needs a copy. Plain bytes are taken as
    the encoded values of `dtype`. With `shape`, the values fill it in row-major order.
    """
    return as_tensor(as_view(data, dtype, shape=shape, overflow=overflow))


def concatenate(tensors: Iterable[object], axis: int = 0) -> Tensor:
    """Join tensors of one dtype. The result is deferred if any of them is stored."""
    parts = [as_view(tensor) for tensor in tensors]
    result = as_tensor(joined(parts, axis))
    buffers = [part.memory for part in parts if part.memory]
    if len(buffers) < len(parts):
        return result
    return materialized(result, buffers[0].engine, next((buffer.owner for buffer in buffers if buffer.owner), None))
