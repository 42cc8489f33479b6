"""Reading many short runs in few calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from tensorsmith.base.units import KIB

_GAP_BYTES = 2 * KIB  # reading through a shorter gap is cheaper than another call


def _spans(offsets: Sequence[int], sizes: Sequence[int]) -> Iterator[tuple[int, int, list[int]]]:
    """The start and end of each group of neighbouring runs, and the numbers of those runs."""
    order = sorted(range(len(offsets)), key=offsets.__getitem__)
    start = end = offsets[order[0]]
    numbers: list[int] = []
    for number in order:
        offset = offsets[number]
        if offset > end + _GAP_BYTES:
            yield start, end, numbers
            start, numbers = offset, []
        numbers.append(number)
        if offset + sizes[number] > end:
            end = offset + sizes[number]
    yield start, end, numbers


def read_in_spans(
    read: Callable[[int, memoryview], None], offsets: Sequence[int], sizes: Sequence[int]
) -> list[memoryview]:
    """The bytes of one or more runs, which may overlap and come in any order. `read` fills a buffer from an offset."""
    runs = [memoryview(b"")] * len(offsets)
    for start, end, numbers in _spans(offsets, sizes):
        span = memoryview(bytearray(end - start))
        read(start, span)
        for number in numbers:
            at = offsets[number] - start
            runs[number] = span[at : at + sizes[number]]
    return runs
