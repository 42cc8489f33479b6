"""PyTorch's sparse and quantised tensors. They read as their plain values, and are tagged as what they were."""

from __future__ import annotations

from typing import Any

from tensorsmith.base.layout import Layout, Shape, as_axis
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import FormatError
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.sources.scaled import scaled
from tensorsmith.sources.scattered import Scattered
from tensorsmith.sources.source import Absent, Tagged


def undecoded(kind: str, dtype: DType, shape: Shape) -> Tensor:
    return Tensor(Absent(dtype, f"it is a {kind} tensor, which tensorsmith doesn't decode"), Layout.row_major(shape))


def _integers(tensor: Tensor) -> Any:
    return deferred_cast(tensor, DTYPES["int64"]).copy().numpy()


def sparse(layout: str, indexes: list[Tensor], values: Tensor, shape: Shape, path: str) -> Tensor:
    """COO has one tensor of indexes, a row for each sparse axis. CSR and CSC have offsets and then indexes."""
    is_coo = layout == "sparse_coo"
    if is_coo:
        sparse_axes = indexes[0].shape[0]
    else:
        sparse_axes = 2 if layout in ("sparse_csr", "sparse_csc") and indexes[0].ndim == 1 else 0
    if not sparse_axes:
        return undecoded(f"scalar, batched or blocked {layout}", values.dtype, shape)
    compressed_axis = int(layout == "sparse_csc")
    count = indexes[-1].shape[-1]
    expected = [(sparse_axes, count)] if is_coo else [(shape[compressed_axis] + 1,), (count,)]
    indexes_fit = [each.shape for each in indexes] == expected and sparse_axes <= len(shape)
    if not indexes_fit or values.shape != (count, *shape[sparse_axes:]):
        raise ValueError(f"a {layout} tensor whose parts don't match its shape")

    def coordinates(start: int, stop: int) -> list[Any]:
        import numpy

        if is_coo:
            return list(_integers(indexes[0][:, start:stop]))
        offsets = indexes[0].numpy()  # mapped, so that a search touches only a few pages
        if offsets[0] != 0 or offsets[-1] != count:
            raise FormatError(f"{path}: the offsets of a {layout} tensor don't run from 0 to {count:,}")
        lines = offsets.searchsorted(numpy.arange(start, stop, dtype=offsets.dtype), "right") - 1
        within_lines = _integers(indexes[1][start:stop])
        return [within_lines, lines] if compressed_axis else [lines, within_lines]

    return as_tensor(Scattered(shape, values, indexes, coordinates, path).view())


def quantized(codes: Tensor, scales: Tensor, zero_points: Tensor, axis: int | None) -> Tensor:
    """With one scale and zero point for the tensor, or one for each index of `axis`."""
    channel = None if axis is None else as_axis(axis, codes.ndim)
    blocks = tuple(1 if each == channel else length for each, length in enumerate(codes.shape))
    # torch multiplies in float32, except by the scale of a channel.
    tensor = scaled(codes, blocks, deferred_cast(scales, DTYPES["float32"]) if axis is None else scales, zero_points)
    return Tensor(Tagged(tensor.source, "quantized"), tensor.layout, tensor.name)
