"""Quantised values with their scales, read as float32."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from math import prod

from tensorsmith.base.layout import Layout, Shape
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.array_source import ArraySource
from tensorsmith.sources.deferred import deferred_cast, deferred_reshape
from tensorsmith.sources.rearranged import Rearranged
from tensorsmith.sources.source import Derived, Source
from tensorsmith.sources.view import AnyView, View, tie_key


def _on_three_axes(shape: Shape, blocks: Shape) -> tuple[Shape, Shape]:
    """Merge the neighbouring axes whose blocks run on from one to the next."""
    axes: list[tuple[int, int]] = []
    for length, block in zip(shape, blocks, strict=True):
        block = max(1, min(block, length))
        if axes and block == length:
            axes[-1] = (axes[-1][0] * length, axes[-1][1] * length)
        elif axes and axes[-1][1] == 1 and length % block == 0:
            axes[-1] = (axes[-1][0] * length, block)
        else:
            axes.append((length, block))
    if len(axes) > 3:
        raise ArgumentError(f"blocks of {blocks} in a tensor of shape {shape} are not supported")
    lengths, sizes = zip(*[(1, 1)] * (3 - len(axes)), *axes, strict=True)
    return lengths, sizes


class _Scaled(ArraySource):
    __slots__ = ("_blocks", "_factors", "_values")

    def __init__(self, values: View, blocks: Shape, factors: Sequence[View]) -> None:
        shape, self._blocks = _on_three_axes(values.shape, blocks)
        super().__init__(DTYPES["float32"], shape)
        grid = tuple(-(-length // block) for length, block in zip(shape, self._blocks, strict=True))
        if values.size and any(factor.size != prod(grid) for factor in factors):
            raise ArgumentError(f"the shape {values.shape} in blocks of {blocks} needs {prod(grid):,} scales")
        self._values = deferred_reshape(deferred_cast(values, self.dtype), shape)
        self._factors = [
            deferred_reshape(deferred_cast(each, DTYPES["float64"]), grid) for each in factors if values.size
        ]

    def read_box(self, corner: Shape, extent: Shape, out: memoryview) -> None:
        self._values.source.gather(self._values.layout.box(corner, extent), out)
        first, skipped = zip(*map(divmod, corner, self._blocks), strict=True)
        counts = [
            -(-(before + length) // block) for before, length, block in zip(skipped, extent, self._blocks, strict=True)
        ]
        nbytes = 8 * prod(counts)
        with Scratch(nbytes * len(self._factors)) as scratch:
            scales, zeros = scratch[:nbytes], scratch[nbytes:]
            for factor, place in zip(self._factors, (scales, zeros), strict=False):
                factor.source.gather(factor.layout.box(first, counts), place)
            kernels.scale(out, extent, self._blocks, skipped, scales, zeros)

    @property
    def inputs(self) -> Sequence[Source]:
        return [tensor.source for tensor in (self._values, *self._factors)]

    @property
    def identity(self) -> Hashable:
        return self.shape, self._blocks, *map(tie_key, (self._values, *self._factors))

    @property
    def footprint(self) -> float:
        return self._values.source.footprint + 12 * len(self._factors) / prod(self._blocks)

    def chunk_bytes(self, layout: Layout) -> int:
        return max(super().chunk_bytes(layout), self._values.source.chunk_bytes(self._values.layout))


def scaled(values: AnyView, blocks: Shape, scales: View, zero_points: View | None = None) -> AnyView:
    """(value - zero point) * scale, with one scale for each block, in row-major order. Edge blocks may be short."""
    source = _Scaled(values, blocks, [scales] if zero_points is None else [scales, zero_points])
    return type(values)(source, Layout.row_major(values.shape), values.name)


class _Reinterpreted(Derived):
    __slots__ = ()

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        self.inner.read_runs(self.dtype.each_nbytes(starts), self.dtype.each_nbytes(counts), out)


def reinterpreted(data: AnyView, dtype: DType, shape: Shape) -> AnyView:
    """A uint8 tensor's bytes, in row-major order, as the encoded values of another dtype."""
    assert data.dtype.name == "uint8"
    assert data.size == dtype.nbytes(prod(shape))
    source = _Reinterpreted(Rearranged(data.source, data.layout, [0], [data.size]), dtype)
    return type(data)(source, Layout.row_major(shape), data.name)
