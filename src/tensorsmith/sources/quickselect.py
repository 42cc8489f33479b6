"""The largest elements of a short tensor, such as a norm's weight.

In 16 bits, a tenth of those may be equal at the cut, where in a matrix it is one in a thousand. Any choice among them
is valid. This one is that of torch's argsort on Linux, and so mergekit's: Hoare's partitions around a median of
three, as in Musser's introsort, followed only as far as the cut.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from tensorsmith.sources.prerequisite import prerequisite
from tensorsmith.sources.team import Team
from tensorsmith.sources.totals import not_finite
from tensorsmith.sources.view import Incidental, View

MOST_ELEMENTS = 8192  # which take a millisecond or two
_SHORTEST_PARTITIONED = 17


def _median(keys: Sequence[float], a: int, b: int, c: int) -> int:
    high, low = (a, b) if keys[a] > keys[b] else (b, a)
    if keys[low] > keys[c]:
        return low
    return c if keys[high] > keys[c] else high


def _partition(keys: list[float], positions: list[int], start: int, stop: int) -> int:
    """Reorders both lists. No key before the result is smaller than one after it."""

    def swap(i: int, j: int) -> None:
        keys[i], keys[j] = keys[j], keys[i]
        positions[i], positions[j] = positions[j], positions[i]

    swap(start, _median(keys, start + 1, (start + stop) // 2, stop - 1))
    pivot, low, high = keys[start], start + 1, stop - 1
    while True:
        while keys[low] > pivot:
            low += 1
        while keys[high] < pivot:
            high -= 1
        if low >= high:
            return low
        swap(low, high)
        low, high = low + 1, high - 1


def _chosen(keys: list[float], count: int) -> list[int]:
    positions, start, stop = list(range(len(keys))), 0, len(keys)
    while stop - start >= _SHORTEST_PARTITIONED:
        middle = _partition(keys, positions, start, stop)
        start, stop = (start, middle) if count < middle else (middle, stop)
    last = sorted(range(start, stop), key=lambda at: -keys[at])[: count - start]
    return positions[:start] + [positions[at] for at in last]


class _Mask(NamedTuple):
    ones: int
    name: str

    def __call__(self, tensors: Sequence[View], team: Team) -> bytes:
        magnitudes = array("f", b"".join(team.scan(tensors, bytes))).tolist()
        if not all(map(math.isfinite, magnitudes)):
            raise not_finite(self.name)
        mask = array("f", bytes(4 * len(magnitudes)))
        for position in _chosen(magnitudes, self.ones):
            mask[position] = 1
        return mask.tobytes()


def largest(magnitudes: View, count: int, name: str) -> View:
    """A mask, from float32."""
    return prerequisite(_Mask(count, Incidental(name)), [magnitudes], magnitudes.dtype, magnitudes.shape)
