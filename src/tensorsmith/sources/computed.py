"""Sources that a kernel computes from others, a tile at a time.

A tile is the least that the kernel can work on. It spans a box of each operand, and a box of each output.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from math import prod
from typing import NamedTuple, Protocol

from tensorsmith.base.layout import Layout, Shape, boxes_of_range
from tensorsmith.base.units import MIB
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.sources.array_source import ArraySource
from tensorsmith.sources.source import Source
from tensorsmith.sources.view import View

ALL = 0  # as a tile's length on an operand's axis: every tile needs all of that axis
_CHUNK_BYTES = 5 * MIB  # a chunk passes through several Sources, each at some cost in Python
_MOST_STAGED = 1 << 20  # elements


class Kernel(Hashable, Protocol):
    """Equal kernels compute the same."""

    def __call__(self, extent: Shape, operands: Sequence[memoryview], outputs: Sequence[memoryview], /) -> None:
        """Fill the outputs' boxes from the operands'. `extent` is the first output's."""


class Operand(NamedTuple):
    view: View
    tile: Shape
    is_column_major: bool = False  # as the kernel wants its box


class Output(NamedTuple):
    dtype: DType
    shape: Shape
    tile: Shape


class _Geometry(NamedTuple):
    operands: tuple[tuple[Layout, Shape, bool], ...]  # as an Operand, without its Source
    outputs: tuple[Output, ...]


_shared_geometry = lru_cache(maxsize=256)(_Geometry)  # a model has many tensors and few shapes


def _box(shape: Shape, tile: Shape, tiles: Sequence[range]) -> tuple[Shape, Shape]:
    """The corner and the extent of some tiles. Those at the edges may be short."""
    corner, extent = [], []
    for length, step, numbers in zip(shape, tile, tiles, strict=True):
        start, stop = (0, length) if step == ALL else (numbers.start * step, min(length, numbers.stop * step))
        corner.append(start)
        extent.append(stop - start)
    return tuple(corner), tuple(extent)


class Computation:
    __slots__ = ("geometry", "kernel", "sources")

    def __init__(self, kernel: Kernel, operands: Sequence[Operand], outputs: Sequence[Output]) -> None:
        self.kernel = kernel
        self.sources = tuple([operand.view.source for operand in operands])
        self.geometry = _shared_geometry(tuple([(each.view.layout, *each[1:]) for each in operands]), tuple(outputs))

    def boxes(self, tiles: Sequence[range]) -> list[tuple[Shape, Shape]]:
        """Of each output."""
        return [_box(shape, tile, tiles) for _, shape, tile in self.geometry.outputs]

    def operands(self, tiles: Sequence[range], stack: ExitStack) -> list[memoryview]:
        """Their boxes, which `stack` lends."""
        reads = []
        for source, (layout, tile, is_column_major) in zip(self.sources, self.geometry.operands, strict=True):
            box = layout.box(*_box(layout.shape, tile, tiles))
            buffer = stack.enter_context(Scratch(source.dtype.nbytes(box.size)))
            reads.append((source, box.permuted(range(len(tile))[::-1]) if is_column_major else box, buffer))
        # Only now, so that all operands stage their work in the same buffers, and leave the others' pages untouched.
        for source, box, buffer in reads:
            source.gather(box, buffer)
        return [buffer for _, _, buffer in reads]

    def run(self, tiles: Sequence[range], outputs: Sequence[memoryview]) -> None:
        with ExitStack() as stack:
            self.kernel(self.boxes(tiles)[0][1], self.operands(tiles, stack), outputs)


class Computed(ArraySource):
    """One output of a Computation. Reading it computes the others too, and drops them."""

    __slots__ = ("computation", "number")

    def __init__(self, computation: Computation, number: int) -> None:
        dtype, shape, _ = computation.geometry.outputs[number]
        super().__init__(dtype, shape)
        self.computation = computation
        self.number = number

    @property
    def _tile(self) -> Shape:
        return self.computation.geometry.outputs[self.number].tile

    def _tiles_around(self, corner: Shape, extent: Shape) -> list[range]:
        axes = zip(corner, extent, self._tile, strict=True)
        return [range(start // step, -(-(start + length) // step)) for start, length, step in axes]

    def _buffers(self, tiles: Sequence[range], stack: ExitStack, own: memoryview | None = None) -> list[memoryview]:
        buffers = []
        for number, (_, extent) in enumerate(self.computation.boxes(tiles)):
            nbytes = self.computation.geometry.outputs[number].dtype.nbytes(prod(extent))
            buffers.append(own if own is not None and number == self.number else stack.enter_context(Scratch(nbytes)))
        return buffers

    def read_box(self, corner: Shape, extent: Shape, out: memoryview) -> None:
        tiles = self._tiles_around(corner, extent)
        first, computed_extent = self.computation.boxes(tiles)[self.number]
        if computed_extent != extent and extent[0] > 2 * self._tile[0] and prod(computed_extent) > _MOST_STAGED:
            self._read_halves(corner, extent, out)
            return
        with ExitStack() as stack:
            buffers = self._buffers(tiles, stack, out if computed_extent == extent else None)
            self.computation.run(tiles, buffers)
            if computed_extent != extent:
                inside = [at - start for at, start in zip(corner, first, strict=True)]
                wanted = Layout.row_major(computed_extent).box(inside, extent)
                kernels.copy(buffers[self.number], wanted, out, Layout.row_major(extent), self.dtype.block_bytes)

    def _read_halves(self, corner: Shape, extent: Shape, out: memoryview) -> None:
        """A box that cuts through tiles is computed in a buffer of its own, which is thus kept small."""
        middle = corner[0] + extent[0] // 2
        rows = middle - middle % self._tile[0] - corner[0]
        nbytes = self.dtype.nbytes(rows * prod(extent[1:]))
        self.read_box(corner, (rows, *extent[1:]), out[:nbytes])
        self.read_box((corner[0] + rows, *corner[1:]), (extent[0] - rows, *extent[1:]), out[nbytes:])

    def _tiles_of_rows(self, start: int, stop: int) -> list[range]:
        row = prod(self.shape[1:])
        return self._tiles_around((start // row, *[0] * len(self.shape[1:])), ((stop - start) // row, *self.shape[1:]))

    def read_cast(self, start: int, count: int, dtype: DType, out: memoryview) -> bool:
        """A kernel that can fill 16-bit floats has a method `into`, which says whether they all fit."""
        into = getattr(self.computation.kernel, "into", None)
        if into is None or dtype.name not in ("float16", "bfloat16"):
            return False
        for corner, extent in boxes_of_range(self.shape, start, start + count):
            tiles, nbytes = self._tiles_around(corner, extent), dtype.nbytes(prod(extent))
            if self.computation.boxes(tiles)[0][1] != extent:
                return False
            with ExitStack() as stack:
                if not into(dtype, extent, self.computation.operands(tiles, stack), out[:nbytes]):
                    return False
            out = out[nbytes:]
        return True

    def read_all_outputs(self, start: int, stop: int, stack: ExitStack) -> list[tuple[int, memoryview]]:
        """For whole granules of this output: each output's bytes, which `stack` lends, and their offset in it."""
        tiles = self._tiles_of_rows(start, stop)
        buffers = self._buffers(tiles, stack)
        self.computation.run(tiles, buffers)
        outputs = zip(self.computation.geometry.outputs, self.computation.boxes(tiles), strict=True)
        offsets = [dtype.nbytes(corner[0] * prod(shape[1:])) for (dtype, shape, _), (corner, _) in outputs]
        return list(zip(offsets, buffers, strict=True))

    @property
    def inputs(self) -> Sequence[Source]:
        return self.computation.sources

    @property
    def identity(self) -> Hashable:
        computation = self.computation
        return computation.kernel, computation.geometry, self.number, *[source.identity for source in self.inputs]

    @property
    def footprint(self) -> float:
        operands, outputs = self.computation.geometry
        read = sum(source.footprint * layout.size for source, (layout, *_) in zip(self.inputs, operands, strict=True))
        written = sum(dtype.nbytes(prod(shape)) for dtype, shape, _ in outputs)
        return (read + written) / max(1, prod(self.shape))

    def chunk_bytes(self, layout: Layout) -> int:
        operands = zip(self.inputs, self.computation.geometry.operands, strict=True)
        budgets = (source.chunk_bytes(view) for source, (view, *_) in operands)
        return max(_CHUNK_BYTES, super().chunk_bytes(layout), *budgets)

    @property
    def relative_error(self) -> float | None:
        """A kernel that measures it has an attribute of this name."""
        return None if self.number else getattr(self.computation.kernel, "relative_error", None)

    @property
    def granule(self) -> int:
        """Several outputs are written together, which takes whole rows."""
        is_alone = len(self.computation.geometry.outputs) == 1
        return 1 if is_alone else self._tile[0] * prod(self.shape[1:])


def computed(kernel: Kernel, operands: Sequence[Operand], *outputs: Output) -> list[View]:
    """The operands and the outputs have one rank. Their dtypes are not packed."""
    computation = Computation(kernel, operands, outputs)
    return [Computed(computation, number).view() for number in range(len(outputs))]


class _Fill(NamedTuple):
    data: bytes

    def __call__(self, extent: Shape, operands: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
        outputs[0][:] = self.data


def constant(data: bytes, dtype: DType) -> View:
    """A vector of a few values."""
    shape = (len(data) // dtype.block_bytes,)
    return computed(_Fill(data), [], Output(dtype, shape, shape))[0]
