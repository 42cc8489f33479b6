"""The layouts of views, from arguments as users give them. The rules are NumPy's."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from math import prod
from types import EllipsisType
from typing import SupportsIndex, TypeAlias

from tensorsmith.base.layout import Layout, Shape, ShapeLike, as_axis, as_integers, as_shape
from tensorsmith.errors import ArgumentError, BoundsError

IndexPart: TypeAlias = SupportsIndex | slice | EllipsisType | None
Index: TypeAlias = IndexPart | tuple[IndexPart, ...]


def indexed(layout: Layout, index: Index) -> Layout:
    parts = list(index) if isinstance(index, tuple) else [index]
    rank = len(layout.shape)
    used = sum(part is not None and part is not ... for part in parts)
    ellipses = [position for position, part in enumerate(parts) if part is ...] or [len(parts)]
    if used > rank:
        raise BoundsError(f"{used} indexes are too many for the shape {layout.shape}")
    if len(ellipses) > 1:
        raise BoundsError("an index can have only one '...'")
    parts[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (rank - used)

    shape, strides, offset, axis = [], [], layout.offset, 0
    for part in parts:
        if part is None:
            shape.append(1)
            strides.append(0)
            continue
        length, stride = layout.shape[axis], layout.strides[axis]
        if isinstance(part, slice):
            picked = _picked(part, length)
            shape.append(len(picked))
            strides.append(stride * picked.step if len(picked) > 1 else stride)
            offset += stride * picked.start if picked else 0
        else:
            offset += stride * _position(part, length, axis)
        axis += 1
    return Layout(as_shape(shape), tuple(strides), offset)


def _picked(part: slice, length: int) -> range:
    try:
        return range(length)[part]
    except (TypeError, ValueError) as error:
        raise BoundsError(f"{part} is not a valid slice: {error}") from None


def _position(part: object, length: int, axis: int) -> int:
    try:
        if isinstance(part, bool):  # a mask to NumPy, so not 0 or 1 to us
            raise TypeError
        position = operator.index(part)  # type: ignore[arg-type]
    except TypeError:
        raise BoundsError(
            f"an index is an integer, a slice, '...' or None, not {part!r:.80}. To pick rows, use copy_rows()."
        ) from None
    if not -length <= position < length:
        raise BoundsError(f"index {position} is out of range for axis {axis}, of length {length}")
    return position % length


def boxed(layout: Layout, starts: ShapeLike, stops: ShapeLike) -> Layout:
    """From `starts` up to `stops` on each axis, where a negative number leaves that end open."""
    starts, stops = as_integers(starts), as_integers(stops)
    if not len(starts) == len(stops) == len(layout.shape):
        raise BoundsError(f"the shape {layout.shape} needs a start and a stop for each axis, not {starts} and {stops}")
    for axis, (start, stop, length) in enumerate(zip(starts, stops, layout.shape, strict=True)):
        start, stop = max(start, 0), length if stop < 0 else stop
        if not start <= stop <= length:
            raise BoundsError(f"{start} to {stop} is not a range of axis {axis}, of length {length}")
        layout = layout.narrow(axis, start, stop - start)
    return layout


def permuted(layout: Layout, axes: ShapeLike) -> Layout:
    rank, given = len(layout.shape), as_integers(axes)
    order = [as_axis(axis, rank) for axis in given]
    if sorted(order) != list(range(rank)):
        raise ArgumentError(f"{given} is not a permutation of the axes of the shape {layout.shape}")
    return layout.permuted(order)


def row_ranges(shape: Shape, ranges: Iterable[Sequence[SupportsIndex]]) -> tuple[list[int], list[int]]:
    """The starts and lengths of half-open (start, stop) ranges of the first axis."""
    if not shape:
        raise BoundsError("a scalar has no rows")
    starts, counts, rows = [], [], shape[0]
    try:
        pairs = [(operator.index(start), operator.index(stop)) for start, stop in ranges]
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"rows are given as (start, stop) pairs of integers: {error}") from None
    for start, stop in pairs:
        if not 0 <= start <= stop <= rows:
            raise BoundsError(f"({start}, {stop}) is not a range of {rows} rows")
        starts.append(start)
        counts.append(stop - start)
    return starts, counts


def broadcast(layout: Layout, shape: ShapeLike) -> Layout:
    shape = as_shape(shape)
    added = len(shape) - len(layout.shape)
    if added < 0 or any(old not in (1, new) for old, new in zip(layout.shape, shape[added:], strict=True)):
        raise ArgumentError(f"the shape {layout.shape} can't be broadcast to {shape}")
    kept = (stride * (old == new) for old, new, stride in zip(layout.shape, shape[added:], layout.strides, strict=True))
    return Layout(shape, (*(0,) * added, *kept), layout.offset)


def common_shape(shapes: Sequence[Shape]) -> Shape:
    """The one that they are all broadcast to."""
    common: list[int] = []
    for lengths in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        if len(longer := set(lengths) - {1}) > 1:
            raise ArgumentError(f"the shapes {' and '.join(map(str, dict.fromkeys(shapes)))} can't be broadcast to one")
        common.append(min(longer, default=1))
    return tuple(common[::-1])


def resolved_shape(shape: ShapeLike, size: int) -> Shape:
    """A shape of `size` elements, with the length worked out that is given as -1."""
    given = lengths = as_integers(shape)
    if given.count(-1) == 1 and (others := -prod(given)) > 0:
        lengths = tuple(size // others if length == -1 else length for length in given)
    if prod(lengths) != size or min(lengths, default=0) < 0:
        raise ArgumentError(f"{size:,} elements don't fit the shape {given}")
    return as_shape(lengths)


def reshaped(layout: Layout, shape: Shape) -> Layout | None:
    """None if no strides can give this order, so that a copy is needed."""
    if layout.is_contiguous:
        return Layout.row_major(shape, layout.offset)
    merged = layout.merged()
    runs = list(zip(merged.shape, merged.strides, strict=True))
    strides, (left, stride) = [], runs.pop()
    for length in reversed(shape):  # each new axis must be cut from one merged axis
        if left == 1 and length > 1:
            left, stride = runs.pop()
        if left % length:
            return None
        strides.append(stride)
        left, stride = left // length, stride * length
    return Layout(shape, tuple(reversed(strides)), layout.offset)
