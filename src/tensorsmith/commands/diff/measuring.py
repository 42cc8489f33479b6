"""Measuring how pairs of tensors differ, and confirming in the same pass that one is the other's cast."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from tensorsmith.commands.diff.hints import rounded_sides, rounding_hint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.streaming.comparison import EXACT, Difference, Tolerance, compare_chunks
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.scanning import scan

Measured: TypeAlias = tuple[Difference, str | None]  # with a hint


def _is_rounding(original: memoryview, dtype: DType, rounded: memoryview, rounded_dtype: DType) -> bool:
    if not kernels.can_encode(rounded_dtype):
        return False
    with Scratch(len(rounded)) as expected:
        for saturate in (True, False):  # tools differ on what overflows
            kernels.cast(original, dtype, expected, rounded_dtype, saturate=saturate)
            if kernels.same_bytes(expected, rounded):
                return True
            if not compare_chunks(expected, rounded_dtype, rounded, rounded_dtype, 0, EXACT).mismatches:
                return True  # the same but for the bits of a NaN or the sign of a zero
    return False


def measure(pairs: Sequence[tuple[Tensor, Tensor]], tolerance: Tolerance, executor: Executor) -> list[Measured]:
    """Each pair's difference, and a hint if one is the other's cast.

    A cast is the commonest difference and touches every tensor, so it is confirmed in the same pass.
    """
    candidates = [rounded_sides(a.dtype, b.dtype) for a, b in pairs]
    refuted: set[tuple[int, str]] = set()

    def work(number: int, start: int, chunks: Sequence[memoryview]) -> Difference:
        (a, b), (left, right) = pairs[number], chunks
        for side in candidates[number]:
            operands = (right, b.dtype, left, a.dtype) if side == "A" else (left, a.dtype, right, b.dtype)
            if (number, side) not in refuted and not _is_rounding(*operands):
                refuted.add((number, side))
        return compare_chunks(left, a.dtype, right, b.dtype, start, tolerance)

    def hint(number: int) -> str | None:
        confirmed = (side for side in candidates[number] if (number, side) not in refuted)
        return next((rounding_hint(side, pairs[number]["AB".index(side)].dtype) for side in confirmed), None)

    differences = scan(pairs, work, Difference.then, executor)
    return [(found or Difference(), hint(number)) for number, found in enumerate(differences)]
