"""What is kept of each tensor at each checkpoint."""

from __future__ import annotations

import math
from array import array
from collections.abc import Iterator
from typing import Any, NamedTuple

from tensorsmith.base.layout import Shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType
from tensorsmith.streaming.updates import Update


class Point(NamedTuple):
    """The norms are Euclidean, and like `max_abs` cover the finite values."""

    norm: float
    max_abs: float
    update: float | None  # the norm of the change since the checkpoint before. None if there is nothing to compare with
    nan: int
    inf: int

    @classmethod
    def of(cls, found: Update, *, has_earlier: bool) -> Point:
        # A change too small to be squared is still a change.
        update = max(math.sqrt(found.squared_change), found.max_change) if has_earlier else None
        return cls(max(math.sqrt(found.squares), found.max_abs), found.max_abs, update, found.nans, found.infinities)


_FIELDS = len(Point._fields)


class Curve:
    """A tensor's points, by the number of the checkpoint. They are packed, as a long run has millions."""

    __slots__ = ("_packed", "dtype", "largest_update", "shape")

    dtype: DType  # at its last point, like the shape
    shape: Shape

    def __init__(self, length: int) -> None:
        self._packed = array("d", [math.nan]) * (length * _FIELDS)  # NaN stands for None
        self.largest_update = 0.0  # before its last point

    def add(self, number: int, tensor: Tensor, point: Point) -> None:
        if previous := self.last_before(number):
            self.largest_update = max(self.largest_update, previous.update or 0)
        self.dtype, self.shape = tensor.dtype, tensor.shape
        values = array("d", [math.nan if value is None else value for value in point])
        self._packed[number * _FIELDS : (number + 1) * _FIELDS] = values

    def at(self, number: int) -> Point | None:
        """None where the checkpoint is damaged, or lacks the tensor."""
        norm, max_abs, update, nan, inf = self._packed[number * _FIELDS : (number + 1) * _FIELDS]
        if math.isnan(norm):
            return None
        return Point(norm, max_abs, None if math.isnan(update) else update, int(nan), int(inf))

    def points(self) -> list[Point | None]:
        return [self.at(number) for number in range(len(self._packed) // _FIELDS)]

    def before(self, number: int) -> Iterator[tuple[int, Point]]:
        """The earlier points with their numbers, the latest first."""
        return ((earlier, point) for earlier in reversed(range(number)) if (point := self.at(earlier)))

    def last_before(self, number: int) -> Point | None:
        return next((point for _, point in self.before(number)), None)

    @property
    def is_constant(self) -> bool:
        """As far as it could be compared, which is at least once."""
        points = [point for point in self.points() if point]
        updates = {point.update for point in points} - {None}
        return updates == {0} and len({(point.nan, point.inf) for point in points}) == 1

    def as_dict(self) -> dict[str, Any]:
        """A list for each figure. JSON has no infinity, so a norm too large for float64 is None."""
        points = self.points()
        columns = {
            field: [None if point is None or point[index] == math.inf else point[index] for point in points]
            for index, field in enumerate(Point._fields)
        }
        return {"dtype": self.dtype.name, "shape": list(self.shape), **columns}
