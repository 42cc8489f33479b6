"""Comparisons for tests and scripts, with failures that say where and by how much."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice

from tensorsmith.base.layout import unravel
from tensorsmith.core.values import item
from tensorsmith.errors import ArgumentError, MismatchError, some_of
from tensorsmith.exchange.intake import as_view
from tensorsmith.sources.deferred import widened
from tensorsmith.sources.view import View
from tensorsmith.streaming.comparison import Difference, Tolerance, compare, compare_range

_POSITIONS_SHOWN = 5
_TENSORS_SHOWN = 5
_SEARCH_STEP = 1 << 18


def equals(tensor: View, other: object, *, equal_nan: bool) -> bool:
    other = as_view(other)
    return tensor.shape == other.shape and not compare([(tensor, other)], Tolerance(equal_nan=equal_nan))[0].mismatches


def _mismatches(a: View, b: View, first: int, tolerance: Tolerance) -> Iterator[int]:
    a, b, start = widened(a), widened(b), first
    while start < a.size:
        stop = min(a.size, start + _SEARCH_STEP)
        found = compare_range(a, b, start, stop, tolerance)
        if found.mismatches:
            yield found.first_mismatch
        start = found.first_mismatch + 1 if found.mismatches else stop


def _explain(a: View, b: View, found: Difference, tolerance: Tolerance) -> str:
    def pair(position: int) -> str:
        index = unravel(position, a.shape)
        return f"{list(index)}: {item(a, index)} against {item(b, index)}"

    first = list(islice(_mismatches(a, b, found.first_mismatch, tolerance), min(_POSITIONS_SHOWN, found.mismatches)))
    lines = [
        f"{found.mismatches:,} of {a.size:,} elements differ (rtol={tolerance.rtol:g}, atol={tolerance.atol:g})",
        *(f"  at {pair(position)}" for position in first),
        *([f"  and {found.mismatches - len(first):,} more"] if found.mismatches > len(first) else []),
        f"  worst absolute error {found.max_abs:.6g} at {pair(found.max_abs_at)}",
        *([f"  worst relative error {found.max_rel:.6g} at {pair(found.max_rel_at)}"] if found.max_rel else []),
    ]
    return "\n".join(lines)


def _paired(actual: object, expected: object, name: str, faults: list[str]) -> Iterator[tuple[str, View, View]]:
    """Tensors of equal shape, each pair with the start of its message. What doesn't pair up goes to `faults`."""
    prefix = f"{name!r}: " if name else ""
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        for side, one, other in (("actual", actual, expected), ("expected", expected, actual)):
            if unmatched := [str(key) for key in one if key not in other]:
                faults.append(f"{prefix}only the {side} mapping has {some_of(unmatched, _TENSORS_SHOWN)}")
        for key in filter(expected.__contains__, actual):
            yield from _paired(actual[key], expected[key], f"{name}.{key}" if name else str(key), faults)
    elif isinstance(actual, Mapping) or isinstance(expected, Mapping):
        raise ArgumentError(f"{prefix}can't compare a {type(actual).__name__} with a {type(expected).__name__}")
    elif (a := as_view(actual)).shape != (b := as_view(expected)).shape:
        faults.append(f"{prefix}the shapes differ: {a.shape} against {b.shape}")
    else:
        yield prefix, a, b


def assert_close(actual: object, expected: object, rtol: float = 1e-5, atol: float = 1e-8) -> None:
    """Raise AssertionError unless |actual - expected| <= atol + rtol * |expected| everywhere.

    Takes two tensors or arrays, or two mappings of them such as checkpoints. Shapes must be equal,
    dtypes may differ, and NaN matches NaN.
    """
    tolerance, faults = Tolerance(rtol, atol), list[str]()
    pairs = list(_paired(actual, expected, "", faults))
    differences = compare([(a, b) for _, a, b in pairs], tolerance)
    failed = [(*pair, found) for pair, found in zip(pairs, differences, strict=True) if found.mismatches]
    faults += [prefix + _explain(a, b, found, tolerance) for prefix, a, b, found in failed[:_TENSORS_SHOWN]]
    if len(failed) > _TENSORS_SHOWN:
        faults.append(f"and {len(failed) - _TENSORS_SHOWN:,} more tensors differ")
    if faults:
        raise MismatchError("\n".join(faults))
