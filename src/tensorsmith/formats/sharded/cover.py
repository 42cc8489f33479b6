"""Putting a tensor together, once its pieces are shown to cover it exactly once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import TypeAlias

from tensorsmith.base.layout import Layout, Shape
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DType
from tensorsmith.sources.mosaic import Mosaic, Piece
from tensorsmith.sources.source import Absent, Broken

_MOST_CUT_AXES = 8  # a piece has 2^n corners
_Boxes: TypeAlias = tuple[tuple[Shape, Shape], ...]  # the corner and the extent of each piece


def broken(dtype: DType, shape: Shape, problem: str) -> Tensor:
    return Tensor(Broken(dtype, problem), Layout.row_major(shape))


def refused(dtype: DType, shape: Shape, problem: str) -> Tensor:
    return Tensor(Absent(dtype, problem), Layout.row_major(shape))


def dtype_problem(dtype: DType) -> str | None:
    if dtype.kind == "opaque":
        return f"its dtype torch.{dtype} has no defined values"
    if dtype.block_size > 1:
        return f"its dtype {dtype} is packed, and such pieces are not merged. Save it as uint8"
    return None


def _is_inside(shape: Shape, corner: Shape, extent: Shape) -> bool:
    if not len(corner) == len(extent) == len(shape):
        return False
    return all(start + length <= whole for start, length, whole in zip(corner, extent, shape, strict=True))


def _is_exact(shape: Shape, boxes: _Boxes) -> bool:
    """Differencing a box along every axis leaves +1 or -1 at its corners, and can be undone by summing.

    So boxes add up to one everywhere just if their corners cancel, but for the origin. Unlike a
    comparison of pairs, this is linear in the number of pieces.
    """
    corners = Counter[Shape]()
    for corner, extent in boxes:
        edges = [
            (start, start + length) if start + length < whole else (start,)
            for start, length, whole in zip(corner, extent, shape, strict=True)
        ]
        for point in product(*edges):
            corners[point] += (-1) ** sum(at != start for at, start in zip(point, corner, strict=True))
    return {point: count for point, count in corners.items() if count} == {(0,) * len(shape): 1}


@lru_cache(maxsize=32)  # a model has few shapes, and tensors of one shape are cut alike
def _cover_problem(shape: Shape, boxes: _Boxes, why_short: str) -> str | None:
    for corner, extent in boxes:
        if not _is_inside(shape, corner, extent):
            return f"its piece of shape {extent} at {corner} lies outside its shape {shape}"
        if sum(length < whole for length, whole in zip(extent, shape, strict=True)) > _MOST_CUT_AXES:
            return f"it is cut along more than {_MOST_CUT_AXES} axes"
    if (held := sum(prod(extent) for _, extent in boxes)) < prod(shape):
        return f"{why_short}, and its pieces hold only {held:,} of {prod(shape):,} elements"
    if boxes and not _is_exact(shape, boxes):
        return "its pieces overlap. The folder may mix the files of different saves"
    return None


def _piece_problem(dtype: DType, pieces: Sequence[Piece]) -> str | None:
    for corner, tensor in pieces:
        if problem := tensor.source.problem:
            return problem
        if tensor.dtype != dtype:
            return f"it is {dtype}, but its piece at {corner} is {tensor.dtype}"
    return None


def assembled(dtype: DType, shape: Shape, pieces: Sequence[Piece], why_short: str = "a piece is missing") -> Tensor:
    """The whole tensor, or a Broken one that says what is wrong with the pieces."""
    pieces = [piece for piece in pieces if piece.tensor.size]
    boxes = tuple((corner, tensor.shape) for corner, tensor in pieces)
    if problem := _piece_problem(dtype, pieces) or _cover_problem(shape, boxes, why_short):
        return broken(dtype, shape, problem)
    return as_tensor(pieces[0].tensor if len(pieces) == 1 else Mosaic(dtype, shape, pieces).view())
