"""Tensors from other data, and from each other."""

from __future__ import annotations

from collections.abc import Iterable

from tensorsmith.base.layout import ShapeLike
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DTypeLike
from tensorsmith.exchange.intake import as_view
from tensorsmith.sources.cast import Overflow
from tensorsmith.sources.mosaic import joined, stacked
from tensorsmith.streaming.reading import computed_from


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
    return computed_from(parts, as_tensor(joined(parts, axis)))


def stack(tensors: Iterable[object], axis: int = 0) -> Tensor:
    """Join tensors of one dtype and shape along a new axis. The result is deferred if any of them is stored."""
    parts = [as_view(tensor) for tensor in tensors]
    return computed_from(parts, as_tensor(stacked(parts, axis)))
