"""The arithmetic of an adapted weight. Each function gives it before its rounding."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

from tensorsmith.base.layout import Layout, Shape
from tensorsmith.core.tensor import Tensor, as_tensor
from tensorsmith.dtype import DTYPES
from tensorsmith.engines import kernels
from tensorsmith.errors import FormatError
from tensorsmith.sources.computed import Operand, Output, computed, constant
from tensorsmith.sources.deferred import deferred_cast, deferred_reshape, rounded, unrounded
from tensorsmith.sources.expression import evaluated, term
from tensorsmith.sources.mosaic import joined
from tensorsmith.sources.prerequisite import holder
from tensorsmith.sources.product import product
from tensorsmith.sources.totals import Formula, scaled_by_row
from tensorsmith.sources.view import View, label

_FLOAT32, _FLOAT64 = DTYPES["float32"], DTYPES["float64"]


class _Finite(NamedTuple):
    label: str

    def __call__(self, extent: Shape, operands: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
        if not math.isfinite(kernels.largest_magnitude(operands[0], _FLOAT32.name)):
            raise FormatError(f"in the adapter, {self.label} holds NaN or infinity. Use an earlier checkpoint of it.")
        outputs[0][:] = operands[0]


def factor(tensor: View) -> View:
    """In float32, as peft loads it. One NaN from a run that diverged would spoil a whole row of the weight."""
    tile = (1,) * tensor.ndim
    operand = Operand(deferred_cast(tensor, _FLOAT32), tile)
    return computed(_Finite(label(tensor)), [operand], Output(_FLOAT32, tensor.shape, tile))[0]


def finite(tensor: View) -> View:
    """For a tensor of any type that is to replace another."""
    return factor(tensor) if tensor.is_floating_point and tensor.dtype is not _FLOAT64 else tensor


def bands_of(weight: Tensor, count: int) -> list[Tensor]:
    if count == 1 or not weight.ndim:
        return [weight] * count
    rows = -(-len(weight) // count)
    return [weight[band * rows : (band + 1) * rows] for band in range(count)]


def as_matrix(tensor: View) -> View:
    """A convolution's kernel is flattened after its first axis."""
    return deferred_reshape(tensor, (tensor.shape[0], math.prod(tensor.shape[1:])))


def with_added(weight: View, delta: View, scale: float) -> View:
    return evaluated(term(weight) + term(deferred_reshape(delta, weight.shape)) * scale)


def _over_root(sums: Sequence[float]) -> list[float]:
    return [1 / math.sqrt(sums[0]) if sums[0] else 0]


def with_row_lengths(weight: View, lengths: View, name: str) -> View:
    """DoRA (Liu et al., 2024), where an output feature is a row."""
    values = term(as_matrix(weight))
    directions = scaled_by_row(values, Formula(_over_root), [values * values], name)
    return deferred_reshape(evaluated(term(directions) * deferred_reshape(lengths, (len(weight), 1))), weight.shape)


def with_column_lengths(weight: View, lengths: View, name: str) -> View:
    """DoRA, where an output feature is a column. Their norms take a first pass."""
    rows, columns = weight.shape
    values = term(weight)
    ones = constant(struct.pack("<d", 1), _FLOAT64).broadcast_to((1, rows))
    squares = product(ones, evaluated(values * values)).T
    factors = scaled_by_row(term(deferred_reshape(lengths, (columns, 1))), Formula(_over_root), [term(squares)], name)
    return evaluated(values * View(holder(deferred_cast(factors, weight.dtype)), Layout.row_major((columns,))))


def with_rows_replaced(weight: View, numbers: Sequence[int], rows: View) -> View:
    both = as_tensor(unrounded(joined([weight, rounded(rows, weight.dtype)])))
    places = {number: len(weight) + at for at, number in enumerate(numbers)}  # of the new rows, in `both`
    ranges, start = [], 0
    for number, place in sorted(places.items()):
        ranges += [(start, number), (place, place + 1)]
        start = number + 1
    return both.copy_rows([*ranges, (start, len(weight))])
