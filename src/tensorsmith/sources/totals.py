"""Numbers that follow from the sums of some expressions, over a whole tensor or over each of its rows."""

from __future__ import annotations

import math
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from tensorsmith.base.layout import Layout, Shape
from tensorsmith.dtype import DTYPES
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.computed import Output, computed
from tensorsmith.sources.expression import Compiler, Expression, Program, term
from tensorsmith.sources.prerequisite import prerequisite
from tensorsmith.sources.source import Absent
from tensorsmith.sources.team import Team
from tensorsmith.sources.view import Incidental, View, label_for


class Formula(NamedTuple):
    """`function(sums, *settings)` gives some numbers. This is a value, so that tied tensors are known to stay tied."""

    function: Callable[..., Sequence[float]]
    settings: tuple[Hashable, ...] = ()


def _numbers(formula: Formula, sums: Sequence[float], name: str | None) -> Sequence[float]:
    if not all(map(math.isfinite, sums)):
        raise not_finite(name)
    return formula.function(sums, *formula.settings)


def not_finite(name: str | None) -> ArgumentError:
    return ArgumentError(
        f"{label_for(name)} holds NaN, infinity or a huge value in one of the inputs, which would spoil all of it. "
        f"To find it, run `tensorsmith verify` on each."
    )


def _packed(numbers: Sequence[float], dtype: str) -> bytes:
    return array("d" if dtype == "float64" else "f", numbers).tobytes()


class _Whole(NamedTuple):
    program: Program
    formula: Formula
    name: str

    def __call__(self, tensors: Sequence[View], team: Team) -> bytes:
        def sums(*chunks: memoryview) -> list[float]:
            length = max(len(chunk) // tensor.dtype.block_bytes for chunk, tensor in zip(chunks, tensors, strict=True))
            return self.program.totals(chunks, 1, length)

        totals = [sum(each) for each in zip(*team.scan(tensors, sums), strict=True)]
        return _packed(_numbers(self.formula, totals, self.name), self.program.working)


def from_sums(formula: Formula, summed: Sequence[Expression], name: str, count: int = 1) -> list[Expression]:
    """The formula's `count` numbers. `name` is the tensor's, which is not empty."""
    compiler = Compiler(*summed)
    reduction = _Whole(compiler.summing(summed), formula, Incidental(name))
    return list(map(term, prerequisite(reduction, compiler.views(), compiler.working, (count,))))


class _ByRow(NamedTuple):
    """The programs' last operand is the factors, which this fills."""

    summing: Program
    scaling: Program
    formula: Formula
    name: str

    def __call__(self, extent: Shape, operands: Sequence[memoryview], outputs: Sequence[memoryview]) -> None:
        rows, working = math.prod(extent[:-1]), DTYPES[self.scaling.working]
        with Scratch(len(outputs[0])) as spread:
            sums = self.summing.totals([*operands, spread], rows, extent[-1])
            step = len(sums) // rows
            factors = [_numbers(self.formula, sums[at : at + step], self.name)[0] for at in range(0, len(sums), step)]
            repeated = Layout((rows, extent[-1]), (1, 0))
            column = memoryview(_packed(factors, working.name))
            kernels.copy(column, repeated, spread, Layout.row_major(repeated.shape), working.block_bytes)
            self.scaling(extent, [*operands, spread], outputs)


def scaled_by_row(values: Expression, formula: Formula, summed: Sequence[Expression], name: str) -> View:
    """Each row, along the last axis, times the formula's number for that row. The operands are read once."""
    working = Compiler(values, *summed).working
    scaled = values * View(Absent(working, "the kernel supplies it"), Layout.row_major(()))
    compiler = Compiler(*summed, scaled)
    kernel = _ByRow(compiler.summing(summed), compiler.storing(scaled), formula, Incidental(name))
    tile = (*[1] * (len(compiler.shape) - 1), compiler.shape[-1])
    return computed(kernel, compiler.operands(tile)[:-1], Output(working, compiler.shape, tile))[0]
