"""Choosing some of a tensor's elements: at random, or the largest. A mask is 1 for those, and 0 for the others."""

from __future__ import annotations

import struct
from bisect import bisect_left
from collections.abc import Hashable, Sequence
from itertools import accumulate
from typing import NamedTuple

from tensorsmith.base.layout import Layout, Shape
from tensorsmith.dtype import DTYPES
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.sources import quickselect
from tensorsmith.sources.deferred import deferred_cast
from tensorsmith.sources.expression import Expression, evaluated, term
from tensorsmith.sources.prerequisite import Prerequisite
from tensorsmith.sources.source import Source
from tensorsmith.sources.team import Team
from tensorsmith.sources.totals import not_finite
from tensorsmith.sources.view import Incidental, View

_FLOAT32 = DTYPES["float32"]
_INFINITY = 0x7F80_0000  # as float32's bits. NaNs are above it
_MINUS_ONE = 0xBF80_0000
_CUT = struct.Struct("<QQ")


class Uniform(Source):
    """Random numbers from 0 up to 1. Each depends on the key and its position alone."""

    __slots__ = ("_key",)

    def __init__(self, key: int) -> None:
        super().__init__(_FLOAT32)
        self._key = key

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        for start, count in zip(starts, counts, strict=True):
            kernels.uniform(self._key, start, out[: 4 * count])
            out = out[4 * count :]

    @property
    def identity(self) -> Hashable:
        return Uniform, self._key


def at_random(shape: Shape, density: float, key: str) -> Expression:
    from hashlib import sha256

    number = int.from_bytes(sha256(key.encode(errors="surrogatepass")).digest()[:8], "little")
    return term(View(Uniform(number), Layout.row_major(shape))) < density


class _Cut(NamedTuple):
    """Finds the magnitude at a place from the largest, by histograms of the high and then the low half of its bits.

    The result is those bits, and the position before which the magnitudes that equal it are chosen.
    """

    place: int
    name: str

    def __call__(self, tensors: Sequence[View], team: Team) -> bytes:
        (magnitudes,) = tensors
        highs = kernels.Tally(0, 16, 16)
        team.scan(tensors, highs.add)
        if highs.locate(1)[0] << 16 >= _INFINITY:
            raise not_finite(self.name)
        high, place, _ = highs.locate(self.place)
        lows = kernels.Tally(high, 0, 16)
        counts = team.scan(tensors, lambda chunk: (lows.add(chunk), len(chunk) // 4))
        low, place, equal = lows.locate(place)
        bits = high << 16 | low
        if place == equal:
            return _CUT.pack(bits, magnitudes.size)
        if low:  # seldom so for 16-bit weights, whose many equal differences have few bits
            counts = team.scan(tensors, lambda chunk: (_count_of(bits, chunk), len(chunk) // 4))
        return _CUT.pack(bits, _position_after(magnitudes, bits, place, counts))


def _count_of(bits: int, words: memoryview) -> int:
    return kernels.Tally(bits, 0, 0).add(words)


def _position_after(magnitudes: View, bits: int, wanted: int, chunks: Sequence[tuple[int, int]]) -> int:
    """Of the first `wanted` elements with these bits. `chunks` has how many each has, and its length."""
    counts, lengths = zip(*chunks, strict=True)
    number = bisect_left(list(accumulate(counts)), wanted)
    start, length, wanted = sum(lengths[:number]), lengths[number], wanted - sum(counts[:number])
    with Scratch(4 * length) as words:
        magnitudes.source.read_range(magnitudes.layout, start, start + length, words)
        found: int = start + bisect_left(range(length), wanted, key=lambda end: _count_of(bits, words[: 4 * end]))
    return found


class Threshold(Source):
    """What the magnitude at each position must exceed to be among the largest."""

    __slots__ = ("_cut",)

    def __init__(self, magnitudes: View, count: int, name: str) -> None:
        super().__init__(_FLOAT32)
        self._cut = Prerequisite(_Cut(count, Incidental(name)), [magnitudes], DTYPES["uint64"])

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        bits, position = _CUT.unpack(self._cut.value())
        just_below = bits - 1 if bits else _MINUS_ONE
        for start, count in zip(starts, counts, strict=True):
            before = min(count, max(0, position - start))
            _fill(out[: 4 * before], just_below)
            _fill(out[4 * before : 4 * count], bits)
            out = out[4 * count :]

    @property
    def inputs(self) -> Sequence[Source]:
        return (self._cut,)

    @property
    def identity(self) -> Hashable:
        return Threshold, self._cut.identity


def _fill(out: memoryview, bits: int) -> None:
    shape = (len(out) // 4,)
    kernels.copy(memoryview(bits.to_bytes(4, "little")), Layout(shape, (0,)), out, Layout(shape, (1,)), 4)


def largest(values: Expression, count: int, name: str) -> Expression:
    """Exactly `count` elements, by magnitude in float32. Of equal ones in a large tensor, the earlier are chosen."""
    magnitudes = deferred_cast(evaluated(abs(values)), _FLOAT32, "ieee")
    if not 0 < count < magnitudes.size:
        return term(count > 0)
    if magnitudes.size <= quickselect.MOST_ELEMENTS:
        return term(quickselect.largest(magnitudes, count, name))
    return term(View(Threshold(magnitudes, count, name), magnitudes.layout)) < magnitudes
