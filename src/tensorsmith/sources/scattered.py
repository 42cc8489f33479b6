"""A stored sparse tensor, read as a dense one in constant memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import TYPE_CHECKING, Any

from tensorsmith.base.layout import Shape
from tensorsmith.errors import FormatError
from tensorsmith.sources.array_source import ArraySource
from tensorsmith.sources.source import Source, Tag
from tensorsmith.sources.view import View

if TYPE_CHECKING:
    from numpy.typing import NDArray

_GROUP_ELEMENTS = 1 << 16


class Scattered(ArraySource):
    """Zeros, plus `values[i]` at each entry i's place on the leading axes.

    Entries are handled in groups, and each group's range on the first axis is remembered. With entries
    in row order, a box then reads only the groups that it needs.
    """

    __slots__ = ("_coordinates", "_group", "_indexes", "_reaches", "_values", "_where")

    def __init__(
        self,
        shape: Shape,
        values: View,
        indexes: Sequence[View],
        coordinates: Callable[[int, int], Sequence[NDArray[Any]]],
        where: str,
    ) -> None:
        """`coordinates(start, stop)` reads `indexes`, and gives those entries' places on each leading axis."""
        super().__init__(values.dtype, shape)
        self._values, self._indexes, self._coordinates, self._where = values, indexes, coordinates, where
        self._group = max(1, _GROUP_ELEMENTS // max(1, prod(values.shape[1:])))
        self._reaches: dict[int, tuple[int, int]] = {}

    def _places(self, start: int, stop: int) -> Sequence[NDArray[Any]]:
        places = self._coordinates(start, stop)
        if any(along.min() < 0 or along.max() >= length for along, length in zip(places, self.shape, strict=False)):
            raise FormatError(f"{self._where}: a sparse tensor of shape {list(self.shape)} has an index outside it")
        self._reaches[start] = int(places[0].min()), int(places[0].max())
        return places

    def read_box(self, corner: Shape, extent: Shape, out: memoryview) -> None:
        import numpy

        dense: NDArray[Any] = numpy.frombuffer(out, self.dtype.numpy()).reshape(extent)
        dense[...] = 0
        count, leading = len(self._values), len(self.shape) - self._values.ndim + 1
        trailing = [slice(at, at + length) for at, length in zip(corner, extent, strict=True)][leading:]
        for start in range(0, count, self._group):
            low, high = self._reaches.get(start, (corner[0], corner[0]))
            if high < corner[0] or low >= corner[0] + extent[0]:
                continue
            stop = min(count, start + self._group)
            places = [along - at for along, at in zip(self._places(start, stop), corner, strict=False)]
            inside = numpy.all([(along >= 0) & (along < n) for along, n in zip(places, extent, strict=False)], axis=0)
            group = self._values[(slice(start, stop), *trailing)]
            values = numpy.empty(group.shape, dense.dtype)
            group.source.gather(group.layout, values.reshape(-1).view("uint8").data)
            numpy.add.at(dense, tuple(along[inside] for along in places), values[inside])

    @property
    def tag(self) -> Tag:
        return "sparse"

    @property
    def inputs(self) -> Sequence[Source]:
        return [tensor.source for tensor in (self._values, *self._indexes)]
