"""Quantised values with their scales, read as float32."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import lru_cache
from math import prod
from typing import Literal, NamedTuple, Self

from tensorsmith.base.layout import Layout, Shape
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.array_source import ArraySource
from tensorsmith.sources.cast import Cast, require_castable
from tensorsmith.sources.deferred import deferred_cast, deferred_reshape
from tensorsmith.sources.source import Source
from tensorsmith.sources.view import AnyView, View

_FLOAT32, _FLOAT64 = DTYPES["float32"], DTYPES["float64"]  # of values and of factors, as the kernel takes them
_ORIGIN = (0, 0, 0)

Operation = Literal["multiply", "divide", "add"]


def _on_three_axes(shape: Shape, blocks: Shape) -> tuple[Shape, Shape]:
    """Merge the neighbouring axes whose blocks run on from one to the next, if there are too many.

    Otherwise the axes stay, so that a transposed view is still a box.
    """
    axes: list[tuple[int, int]] = []
    for length, block in zip(shape, blocks, strict=True):
        block = max(1, min(block, length))
        can_merge = len(axes) > 0 and len(shape) > 3
        if can_merge and block == length:
            axes[-1] = (axes[-1][0] * length, axes[-1][1] * length)
        elif can_merge and axes[-1][1] == 1 and length % block == 0:
            axes[-1] = (axes[-1][0] * length, block)
        else:
            axes.append((length, block))
    if len(axes) > 3:
        raise ArgumentError(f"blocks of {blocks} in a tensor of shape {shape} are not supported")
    lengths, sizes = zip(*[(1, 1)] * (3 - len(axes)), *axes, strict=True)
    return lengths, sizes


class _Geometry(NamedTuple):
    """All that follows from layouts alone. The weights of a model have few, so they share these."""

    operation: Operation
    shape: Shape  # on three axes, as are the next two
    blocks: Shape
    grid: Shape  # of the blocks
    layouts: tuple[Layout, ...]  # of the operands, as they were given
    size: int
    block_count: int
    is_contiguous: bool  # whether every operand is


@lru_cache(maxsize=256)
def _geometry(operation: Operation, blocks: Shape, values: Layout, *factors: Layout) -> _Geometry:
    shape, merged_blocks = _on_three_axes(values.shape, blocks)
    grid = tuple(-(-length // block) for length, block in zip(shape, merged_blocks, strict=True))
    if any(factor.size != prod(grid) for factor in factors):
        raise ArgumentError(f"the shape {values.shape} in blocks of {blocks} needs {prod(grid):,} scales")
    layouts = (values, *factors)
    is_contiguous = all(layout.is_contiguous for layout in layouts)
    return _Geometry(operation, shape, merged_blocks, grid, layouts, values.size, prod(grid), is_contiguous)


class _Scaled(ArraySource):
    """Its operands are the values, and then the factors: the scales, and perhaps the zero points."""

    __slots__ = ("_geometry", "_operands")

    def __init__(self, operands: tuple[Source, ...], geometry: _Geometry) -> None:
        ArraySource.__init__(self, _FLOAT32, geometry.shape)
        self._operands = operands
        self._geometry = geometry

    def _decoded(self, operand: int) -> View:
        """An operand in the kernel's dtype and on its axes. It is made for each read, since keeping it costs memory."""
        geometry = self._geometry
        dtype, shape = (_FLOAT64, geometry.grid) if operand else (_FLOAT32, geometry.shape)
        return deferred_reshape(deferred_cast(View(self._operands[operand], geometry.layouts[operand]), dtype), shape)

    def read_box(self, corner: Shape, extent: Shape, out: memoryview) -> None:
        values, *factors = map(self._decoded, range(len(self._operands)))
        values.source.gather(values.layout.box(corner, extent), out)
        blocks = self._geometry.blocks
        first, skipped = zip(*map(divmod, corner, blocks), strict=True)
        counts = [-(-(before + length) // block) for before, length, block in zip(skipped, extent, blocks, strict=True)]
        nbytes = _FLOAT64.nbytes(prod(counts))
        with Scratch(nbytes * len(factors)) as scratch:
            scales, zeros = scratch[:nbytes], scratch[nbytes:]
            for factor, place in zip(factors, (scales, zeros), strict=False):
                factor.source.gather(factor.layout.box(first, counts), place)
            kernels.scale(out, extent, blocks, skipped, scales, zeros, self._geometry.operation)

    @property
    def batch_key(self) -> Hashable | None:
        if not self._geometry.is_contiguous:
            return None
        key: Hashable = _Scaled
        for operand in self._operands:
            operand_key = operand.batch_key
            if operand_key is None or operand.dtype.block_size > 1:
                return None
            key = key, operand_key, operand.dtype.name
        return key

    def read_batch(self, batch: Sequence[Self], starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        geometries = [scaled._geometry for scaled in batch]
        if not all(counts) or [geometry.size for geometry in geometries] != list(counts):  # some are wanted in part
            super().read_batch(batch, starts, counts, out)
            return
        self._read_operands(batch, 0, counts, _FLOAT32, out)
        block_counts = [geometry.block_count for geometry in geometries]
        nbytes, factors = _FLOAT64.nbytes(sum(block_counts)), range(1, len(self._operands))
        with Scratch(nbytes * len(factors)) as scratch:
            scales, zeros = scratch[:nbytes], scratch[nbytes:]
            for factor, place in zip(factors, (scales, zeros), strict=False):
                self._read_operands(batch, factor, block_counts, _FLOAT64, place)
            values_at = factors_at = 0
            for geometry in geometries:
                values = slice(values_at, values_at + _FLOAT32.block_bytes * geometry.size)
                own = slice(factors_at, factors_at + _FLOAT64.block_bytes * geometry.block_count)
                values_at, factors_at = values.stop, own.stop
                operation, shape, blocks = geometry[:3]
                kernels.scale(out[values], shape, blocks, _ORIGIN, scales[own], zeros[own], operation)

    def _read_operands(
        self, batch: Sequence[Self], operand: int, counts: Sequence[int], dtype: DType, out: memoryview
    ) -> None:
        """The whole of one operand of each, in a dtype."""
        sources = [scaled._operands[operand] for scaled in batch]
        starts = [scaled._geometry.layouts[operand].offset for scaled in batch]
        if sources[0].dtype == dtype:
            sources[0].read_batch(sources, starts, counts, out)
        else:
            Cast(sources[0], dtype, "error", None).cast_batch(sources, starts, counts, out)

    @property
    def inputs(self) -> Sequence[Source]:
        return self._operands

    @property
    def identity(self) -> Hashable:
        return self._geometry, *[operand.identity for operand in self._operands]

    @property
    def footprint(self) -> float:
        values, *factors = self._operands
        for_each_block = 0.0
        for factor in factors:
            for_each_block += _FLOAT64.block_bytes + factor.footprint
        own = 0 if values.dtype is _FLOAT32 else _FLOAT32.block_bytes  # float32 values are scaled where they are read
        return own + values.footprint + for_each_block / prod(self._geometry.blocks)

    def chunk_bytes(self, layout: Layout) -> int:
        values = self._decoded(0)
        return max(super().chunk_bytes(layout), values.source.chunk_bytes(values.layout))


def _blockwise(operation: Operation, values: AnyView, blocks: Shape, factors: Sequence[View]) -> AnyView:
    require_castable(values.source, _FLOAT32, values.name)
    operands: tuple[Source, ...] = (values.source,)
    layouts: tuple[Layout, ...] = (values.layout,)
    shape = values.layout.shape
    for factor in factors if 0 not in shape else ():  # an empty tensor may have any, as it reads none
        require_castable(factor.source, _FLOAT64, factor.name)
        operands += (factor.source,)
        layouts += (factor.layout,)
    source = _Scaled(operands, _geometry(operation, blocks, *layouts))
    return type(values)(source, Layout.row_major(shape), values.name)


def scaled(values: AnyView, blocks: Shape, scales: View, zero_points: View | None = None) -> AnyView:
    """(value - zero point) * scale, with one scale for each block, in row-major order. Edge blocks may be short."""
    return _blockwise("multiply", values, blocks, (scales,) if zero_points is None else (scales, zero_points))


def divided(values: AnyView, blocks: Shape, divisors: View) -> AnyView:
    return _blockwise("divide", values, blocks, (divisors,))


def shifted(values: AnyView, blocks: Shape, offsets: View) -> AnyView:
    return _blockwise("add", values, blocks, (offsets,))
