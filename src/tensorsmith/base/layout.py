"""Where a tensor's elements lie in a flat sequence. Pure arithmetic; every unit is an element."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, SupportsIndex, TypeAlias

from tensorsmith.errors import ArgumentError, BoundsError

MAX_RANK = 64  # NumPy's, and the native core's
_MAX_SIZE = 1 << 62

Shape: TypeAlias = tuple[int, ...]
ShapeLike: TypeAlias = SupportsIndex | Iterable[SupportsIndex]


def as_integers(values: ShapeLike) -> Shape:
    """A tuple of ints, from one integer or several."""
    given: Any = values
    try:
        is_several = type(given) is tuple or (isinstance(given, Iterable) and getattr(given, "ndim", 1) != 0)
        return tuple(map(operator.index, given if is_several else (given,)))
    except TypeError:
        raise ArgumentError(f"expected integers, but got {values!r:.200}") from None


def as_shape(lengths: ShapeLike) -> Shape:
    shape = as_integers(lengths)
    if len(shape) > MAX_RANK:
        raise ArgumentError(f"a tensor has at most {MAX_RANK} axes, not {len(shape):,}")
    if shape and min(shape) < 0:
        raise ArgumentError(f"the shape {shape} has a negative length")
    if prod(filter(None, shape)) > _MAX_SIZE:
        raise ArgumentError("the shape has more than 2^62 elements")
    return shape


def as_axis(axis: int, rank: int) -> int:
    (axis,) = as_integers([axis])
    if not -rank <= axis < rank:
        raise BoundsError(f"axis {axis} is out of range for a tensor with {rank} axes")
    return axis % rank


def unravel(position: int, shape: Shape) -> Shape:
    """The index of the element at a row-major position."""
    index = []
    for length in reversed(shape):
        position, remainder = divmod(position, length)
        index.append(remainder)
    return tuple(reversed(index))


def boxes_of_range(shape: Shape, start: int, stop: int) -> Iterator[tuple[Shape, Shape]]:
    """The fewest (corner, extent) boxes that cover the row-major positions start to stop, in order."""
    if start >= stop:
        return
    if not shape:
        yield (), ()
        return
    row = prod(shape[1:])
    while start < stop:
        index, inside = divmod(start, row)
        whole_rows = 0 if inside else (stop - start) // row
        if whole_rows:
            yield (index, *(0 for _ in shape[1:])), (whole_rows, *shape[1:])
            start += whole_rows * row
            continue
        end = min(row, inside + stop - start)
        for corner, extent in boxes_of_range(shape[1:], inside, end):
            yield (index, *corner), (1, *extent)
        start += end - inside


@lru_cache(maxsize=256)  # it is asked several times of each tensor, and a model has few shapes
def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    expected = 1
    for length, stride in zip(shape[::-1], strides[::-1], strict=True):
        if length != 1 and stride != expected:
            return 0 in shape
        expected *= length
    return True


class Layout(NamedTuple):
    """The element at `index` lies at `offset + sum(index * strides)`. Strides may be zero or negative."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @staticmethod
    @lru_cache(maxsize=1024)
    def row_major(shape: Shape, offset: int = 0) -> Layout:
        """Tensors of one shape share the result, since a model has very many tensors and few shapes."""
        if offset:
            return Layout(*Layout.row_major(shape)[:2], operator.index(offset))
        shape = tuple(map(operator.index, shape))  # NumPy's integers equal Python's, and must not be handed to others
        strides = [1] * len(shape)
        for axis in range(len(shape) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * (shape[axis] or 1)
        return Layout(shape, tuple(strides))

    @classmethod
    def column_major(cls, shape: Shape) -> Layout:
        return cls(shape, cls.row_major(shape[::-1]).strides[::-1])

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def is_contiguous(self) -> bool:
        """Whether row-major order is the order in storage, with no gaps."""
        return _is_contiguous(self.shape, self.strides)

    @property
    def is_transposed(self) -> bool:
        """Whether elements are nearest in storage along an axis other than the last."""
        steps = [abs(stride) for length, stride in zip(self.shape, self.strides, strict=True) if length > 1 and stride]
        return bool(steps) and min(steps) < steps[-1]

    @property
    def span(self) -> range:
        """From the lowest position that is used to the highest."""
        if 0 in self.shape:
            return range(self.offset, self.offset)
        low = high = self.offset
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return range(low, high + 1)

    def merged(self) -> Layout:
        """The same elements in the same order, on the fewest axes."""
        shape: list[int] = []
        strides: list[int] = []
        for length, stride in zip(self.shape, self.strides, strict=True):
            if length == 1:
                continue
            if shape and strides[-1] == stride * length:
                shape[-1] *= length
                strides[-1] = stride
            else:
                shape.append(length)
                strides.append(stride)
        return Layout(tuple(shape), tuple(strides), self.offset)

    def box(self, corner: Sequence[int], extent: Sequence[int]) -> Layout:
        """A box that the caller knows to be inside."""
        return Layout(tuple(extent), self.strides, self.offset + sum(map(operator.mul, corner, self.strides)))

    def permuted(self, order: Sequence[int]) -> Layout:
        return Layout(tuple(self.shape[n] for n in order), tuple(self.strides[n] for n in order), self.offset)

    def narrow(self, axis: int, start: int, length: int) -> Layout:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return Layout(shape, self.strides, self.offset + start * self.strides[axis])

    def in_blocks(self, block_size: int) -> Layout | None:
        """The same view with a block as its unit, or None if it splits blocks."""
        if block_size == 1:
            return self
        if self.size == 0:
            return Layout((0,), (1,))
        shape, strides, offset = self.merged()
        if not shape or strides[-1] != 1 or any(n % block_size for n in (shape[-1], offset, *strides[:-1])):
            return None
        return Layout(
            (*shape[:-1], shape[-1] // block_size),
            (*(stride // block_size for stride in strides[:-1]), 1),
            offset // block_size,
        )
