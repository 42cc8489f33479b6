"""Values for new tensors, made a stretch at a time so that no large temporary array is needed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from tensorsmith.arrays.creation import asarray
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import ArgumentError

if TYPE_CHECKING:
    from numpy.random import Generator
    from numpy.typing import NDArray

# Gives the values at the row-major positions from start to stop. Random fills draw them from the generator.
Fill: TypeAlias = "Callable[[Generator, int, int], NDArray[Any]]"


def number(name: str, value: object) -> float:
    """A finite Python number, which stays an integer if it is one. A narrow NumPy scalar would wrap in arithmetic."""
    tensor = None if isinstance(value, int | float | str | bytes) else asarray(value)
    plain = tensor.item() if tensor is not None and tensor.size == 1 else value
    if not isinstance(plain, int | float) or not abs(plain) < 2**1024:
        raise ArgumentError(f"{name} must be a finite number, not {value!r:.80}")
    return plain


def ramp(first: float, step: float) -> Fill:
    """Exact for integers, which wrap as they must to reach all of uint64."""
    import numpy

    if isinstance(first, int) and isinstance(step, int):
        wide = "uint64" if first >= 2**63 else "int64"
        first, step = first % 2**64, step % 2**64
        return lambda _, start, stop: (first + numpy.arange(start, stop, dtype="uint64") * step).view(wide)
    return lambda _, start, stop: first + numpy.arange(start, stop) * float(step)


def arange(start: float, stop: float, step: float, dtype: DType | None) -> tuple[int, DType, Fill]:
    """The length, dtype and values of NumPy's range."""
    start, stop, step = number("start", start), number("stop", stop), number("step", step)
    if step == 0:
        raise ArgumentError(f"there is no range from {start} to {stop} in steps of 0")
    are_integers = all(isinstance(value, int) for value in (start, stop, step))
    count = max(
        0, -int((start - stop) // step) if are_integers else math.ceil(number("the length", (stop - start) / step))
    )
    dtype = dtype or DTYPES["int64" if are_integers else "float64"]
    # NumPy's step is the distance between its first two values.
    if not are_integers and dtype.kind not in ("int", "uint"):
        return count, dtype, ramp(float(start), start + step - start)
    first, step = int(start), int(start + step) - int(start)
    asarray([first, first + step * max(0, count - 1)], "uint64" if first >= 2**63 else "int64")  # so that nothing wraps
    return count, dtype, ramp(first, step)


def linspace(first: float, last: float, count: int, endpoint: bool, dtype: DType) -> Fill:
    first, last = float(number("start", first)), float(number("stop", last))
    line = ramp(first, (last - first) / max(1, count - endpoint))

    def fill(random: Generator, start: int, stop: int) -> NDArray[Any]:
        values = line(random, start, stop)
        if endpoint and stop == count > 1:
            values[-1] = last
        return values // 1 if dtype.kind in ("int", "uint") else values

    return fill


def diagonal(rows: int, columns: int, k: int) -> Fill:
    first, count = (k, min(rows, columns - k)) if k >= 0 else (-k * columns, min(rows + k, columns))

    def fill(random: Generator, start: int, stop: int) -> NDArray[Any]:
        steps, remainder = divmod(ramp(-first, 1)(random, start, stop), columns + 1)
        is_one: NDArray[Any] = (remainder == 0) & (steps >= 0) & (steps < count)
        return is_one

    return fill


def multinomial(trials: int, probabilities: list[float]) -> Fill:
    """Positions must be at whole rows of counts."""

    def fill(random: Generator, start: int, stop: int) -> NDArray[Any]:
        try:
            return random.multinomial(trials, probabilities, (stop - start) // len(probabilities)).reshape(-1)
        except (ValueError, TypeError, OverflowError) as error:
            raise ArgumentError(f"can't draw {trials} trials from {probabilities!r:.80}: {error}") from error

    return fill


def _last_before(inside: float, outside: float, holds: Callable[[float], bool]) -> float:
    """By bisection, the value nearest to `outside` for which `holds` is true, as it is for `inside`."""
    for _ in range(64):
        middle = inside / 2 + outside / 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside


def uniform(low: float, high: float, dtype: DType) -> Fill:
    low, high = number("low", low), number("high", high)
    number("high - low", high - low)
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
    mean, std = number("mean", mean), number("std", std)
    if std < 0:
        raise ArgumentError(f"std can't be negative, but it is {std}")
    return lambda random, start, stop: random.normal(mean, std, stop - start)


def bernoulli(p: float) -> Fill:
    if not 0 <= (p := number("p", p)) <= 1:
        raise ArgumentError(f"p is a probability, from 0 to 1, not {p}")
    return lambda random, start, stop: random.random(stop - start) < p
