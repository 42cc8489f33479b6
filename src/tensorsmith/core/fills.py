"""Values for new tensors, made a stretch at a time so that no large temporary array is needed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorsmith.core.intake import asarray
from tensorsmith.dtype import DType
from tensorsmith.errors import ArgumentError

if TYPE_CHECKING:
    from numpy.random import Generator
    from numpy.typing import NDArray

# Gives the values at the row-major positions from start to stop. Random fills draw them from the generator.
Fill: TypeAlias = "Callable[[Generator, int, int], NDArray[Any]]"


def _require_finite(**values: float) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise ArgumentError(f"{name} must be finite, not {value}")


def ramp(first: float, step: float) -> Fill:
    """Exact for integers."""
    import numpy

    return lambda _, start, stop: first + numpy.arange(start, stop) * step


def _last_before(inside: float, outside: float, holds: Callable[[float], bool]) -> float:
    """By bisection, the value nearest to `outside` for which `holds` is true, as it is for `inside`."""
    for _ in range(64):
        middle = inside / 2 + outside / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside


def uniform(low: float, high: float, dtype: DType) -> Fill:
    _require_finite(low=low, high=high, **{"high - low": high - low})
    if low >= high:
        raise ArgumentError(f"low must be less than high, but they are {low} and {high}")
    if dtype.kind in ("bool", "int", "uint"):
        first, last = math.ceil(low), math.ceil(high) - 1
        asarray([first, last], dtype)  # an overflow is an error whatever is drawn
        if first > last:
            raise ArgumentError(f"there is no integer from {low} up to {high}")
        drawn: Any = "uint64" if dtype.kind == "uint" else "int64"
        return lambda random, start, stop: random.integers(first, last, stop - start, drawn, endpoint=True)

    def rounded(value: float) -> float:
        return float(asarray([float(value)] * dtype.block_size, dtype, overflow="saturate").item(0).real)

    # Rounding to the dtype must not carry a value out of [low, high).
    top = high if rounded(high) < high else _last_before(low, high, lambda value: rounded(value) < high)
    bottom = low if rounded(low) >= low else _last_before(top, low, lambda value: rounded(value) >= low)
    if not low <= rounded(bottom) <= rounded(top) < high:
        raise ArgumentError(f"{dtype} has no value from {low} up to {high}")
    return lambda random, start, stop: random.uniform(low, high, stop - start).clip(bottom, top)


def normal(mean: float, std: float) -> Fill:
    _require_finite(mean=mean, std=std)
    if std < 0:
        raise ArgumentError(f"std can't be negative, but it is {std}")
    return lambda random, start, stop: random.normal(mean, std, stop - start)


def bernoulli(p: float) -> Fill:
    if not 0 <= p <= 1:
        raise ArgumentError(f"p is a probability, from 0 to 1, not {p}")
    return lambda random, start, stop: random.random(stop - start) < p
