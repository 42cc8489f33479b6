"""Measuring how two tensors of one shape differ, in one pass and in any pair of dtypes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.errors import ArgumentError
from tensorsmith.sources.view import View, label, require_readable
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.reading import chunk_of
from tensorsmith.streaming.scanning import scan


@dataclass(frozen=True)
class Tolerance:
    """NumPy's rule: a pair matches when |a - b| <= atol + rtol * |b|."""

    rtol: float = 0.0
    atol: float = 0.0
    equal_nan: bool = True

    def __post_init__(self) -> None:
        if None in (self.rtol, self.atol) or not (0 <= self.rtol < math.inf and self.atol >= 0):
            raise ArgumentError(f"tolerances are numbers from 0 up, not rtol={self.rtol} and atol={self.atol}")


EXACT = Tolerance()


class Difference(NamedTuple):
    """Positions are row-major. The sums and `max_rel` cover the `finite` pairs, and `max_rel` skips b == 0.

    A mismatch that involves NaN or infinity makes `max_abs` infinite.
    """

    mismatches: int = 0
    first_mismatch: int = 0
    finite: int = 0
    max_abs: float = 0.0
    max_abs_at: int = 0
    max_rel: float = 0.0
    max_rel_at: int = 0
    squared_error: float = 0.0
    dot: float = 0.0
    squares_a: float = 0.0
    squares_b: float = 0.0

    def then(self, later: Difference) -> Difference:
        by_abs = later if later.max_abs > self.max_abs else self
        by_rel = later if later.max_rel > self.max_rel else self
        return Difference(
            self.mismatches + later.mismatches,
            (self if self.mismatches else later).first_mismatch,
            self.finite + later.finite,
            by_abs.max_abs,
            by_abs.max_abs_at,
            by_rel.max_rel,
            by_rel.max_rel_at,
            self.squared_error + later.squared_error,
            self.dot + later.dot,
            self.squares_a + later.squares_a,
            self.squares_b + later.squares_b,
        )


def require_decodable(tensor: View) -> None:
    require_readable(tensor)
    if not kernels.can_decode(tensor.dtype):
        raise ArgumentError(f"{label(tensor)} is {tensor.dtype}, whose values tensorsmith can copy but not decode")


def compare_chunks(
    a: memoryview, dtype_a: DType, b: memoryview, dtype_b: DType, start: int, tolerance: Tolerance
) -> Difference:
    """`start` is the position of their first elements."""
    found = kernels.compare(a, dtype_a, b, dtype_b, tolerance.rtol, tolerance.atol, tolerance.equal_nan)
    if not start:
        return Difference._make(found)
    mismatches, first, finite, max_abs, max_abs_at, max_rel, max_rel_at, *sums = found
    return Difference(
        mismatches, start + first, finite, max_abs, start + max_abs_at, max_rel, start + max_rel_at, *sums
    )


def compare_range(a: View, b: View, start: int, stop: int, tolerance: Tolerance) -> Difference:
    with chunk_of(a, start, stop) as left, chunk_of(b, start, stop) as right:
        return compare_chunks(left, a.dtype, right, b.dtype, start, tolerance)


def compare(
    pairs: Sequence[tuple[View, View]], tolerance: Tolerance, executor: Executor | None = None
) -> list[Difference]:
    for pair in pairs:
        for tensor in pair:
            require_decodable(tensor)

    def measure(number: int, start: int, chunks: Sequence[memoryview]) -> Difference:
        a, b = pairs[number]
        return compare_chunks(chunks[0], a.dtype, chunks[1], b.dtype, start, tolerance)

    results = scan(pairs, measure, Difference.then, executor or Executor())
    return [result or Difference() for result in results]
