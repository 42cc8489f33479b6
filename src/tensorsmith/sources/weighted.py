"""Quantising with an importance matrix, which says how much an error in each column of a weight counts."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from math import prod

from tensorsmith.base.layout import Layout
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.errors import ArgumentError, FormatError
from tensorsmith.sources.cast import Overflow, overflow_error, require_castable, values_of
from tensorsmith.sources.deferred import deferred_cast, requested_cast
from tensorsmith.sources.source import Source, inherited
from tensorsmith.sources.view import AnyView, View, label, label_for, tie_key

_FLOAT32 = DTYPES["float32"]


class Weighted(Source):
    """The blocks of a float32 view. Some encoders use a whole row for each block, so rows are encoded whole."""

    __slots__ = ("_columns", "_importance", "_matrix_size", "_overflow", "_values")

    def __init__(self, values: View, dtype: DType, importance: View, overflow: Overflow) -> None:
        super().__init__(dtype)
        self.part = inherited(values.source.part)
        self._values, self._importance, self._overflow = values, importance, overflow
        self._columns = values.shape[-1]
        self._matrix_size = prod(values.shape[importance.ndim - 1 :])  # elements that share a row of importance

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        nbytes, columns = self.dtype.nbytes, self._columns
        for first, count in zip(starts, counts, strict=True):
            for start, stop in self._pieces(first, first + count):
                piece, out = out[: nbytes(stop - start)], out[nbytes(stop - start) :]
                if stop - start >= columns:
                    self._encode_rows(start, stop, piece)
                    continue
                row_start = start - start % columns
                with Scratch(nbytes(columns)) as row:
                    self._encode_rows(row_start, row_start + columns, row)
                    piece[:] = row[nbytes(start - row_start) : nbytes(stop - row_start)]

    def _pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Each is whole rows of one matrix, or a part of one row."""
        columns = self._columns
        while start < stop:
            if start % columns or stop - start < columns:
                end = min(stop, start - start % columns + columns)
            else:
                end = min(stop - stop % columns, start - start % self._matrix_size + self._matrix_size)
            yield start, end
            start = end

    def _encode_rows(self, start: int, stop: int, out: memoryview) -> None:
        with Scratch(4 * self._columns) as importance, Scratch(4 * (stop - start)) as values:
            self._read_importance(start // self._matrix_size, importance)
            self._values.source.read_range(self._values.layout, start, stop, values)
            position = kernels.weighted_cast(values, importance, out, self.dtype)
            if position is not None and self._overflow == "error":
                (value,) = values_of(values[4 * position :][:4], _FLOAT32)
                raise overflow_error(self._values.name, value, self.dtype)

    def _read_importance(self, matrix: int, out: memoryview) -> None:
        start = matrix * self._columns
        self._importance.source.read_range(self._importance.layout, start, start + self._columns, out)
        finite, _, _, _, (least, _), *_ = kernels.summarize(out, _FLOAT32)
        if finite < self._columns or least < 0:
            raise FormatError(
                f"the importance of {label_for(self._values.name)} holds a negative value, infinity or NaN"
            )

    @property
    def inputs(self) -> Sequence[Source]:
        return self._values.source, self._importance.source

    @property
    def identity(self) -> Hashable:
        return tie_key(self._values), tie_key(self._importance), self.dtype.name, self._overflow

    @property
    def footprint(self) -> float:
        return self.dtype.itemsize + self._values.source.footprint

    def chunk_bytes(self, layout: Layout) -> int:
        return self._values.source.chunk_bytes(self._values.layout)

    @property
    def granule(self) -> int:
        return self._columns


def weighted_cast(tensor: AnyView, dtype: DType, importance: View, overflow: Overflow = "error") -> AnyView:
    """As `requested_cast`, which it is for a dtype that has no use for importance, or that the tensor has already.

    `importance` is [columns], or [experts, columns] for a tensor of [experts, rows, columns].
    """
    if dtype.name == tensor.dtype.name or not kernels.uses_importance(dtype):
        return requested_cast(tensor, dtype, overflow)
    require_castable(tensor.source, dtype, tensor.name)
    if not tensor.shape or tensor.shape[-1] % dtype.block_size:
        raise ArgumentError(
            f"{label(tensor)} has the shape {list(tensor.shape)}, but {dtype} packs rows {dtype.block_size} to a block"
        )
    columns = tensor.shape[-1]
    is_for_each_expert = tensor.ndim == 3 and importance.shape == (tensor.shape[0], columns)
    if importance.shape != (columns,) and not is_for_each_expert:
        raise ArgumentError(
            f"{label(tensor)} has the shape {list(tensor.shape)}, but its importance has {list(importance.shape)}"
        )
    source = Weighted(deferred_cast(tensor, _FLOAT32, overflow), dtype, deferred_cast(importance, _FLOAT32), overflow)
    return type(tensor)(source, Layout.row_major(tensor.shape), tensor.name, tensor.history)
