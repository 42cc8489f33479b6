"""The wire format of Protocol Buffers, walked in place: a field's content is read only when it is asked for."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.units import KIB
from tensorsmith.dtype import DType
from tensorsmith.errors import FormatError
from tensorsmith.storage.base import Storage

if TYPE_CHECKING:
    import numpy

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
WIDTHS = {FIXED64: 8, FIXED32: 4}
_LONGEST_VARINT = 10
_BUFFER_BYTES = 8 * KIB
_RUN_BYTES = 32 * KIB  # decoding takes some forty times as much


class Field(NamedTuple):
    number: int
    wire: int
    start: int  # of its content
    stop: int
    value: int = 0  # of a varint, as an int64


class Wire:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.whole = Field(0, BYTES, 0, storage.size)
        self.steps = limits.Budget(limits.STEPS, storage.path)
        self.text_bytes = limits.Budget(limits.HEADER_BYTES, storage.path)
        self._buffer, self._start = b"", 0

    def damaged(self, position: int, cause: str) -> FormatError:
        return FormatError(
            f"{self.storage.path}: the file is damaged at byte {position:,}: {cause}. "
            f"If it was downloaded, fetch it again."
        )

    def read(self, start: int, size: int) -> bytes:
        if not self._start <= start <= self._start + len(self._buffer) - size:
            self._buffer = self.storage.read(start, max(size, min(_BUFFER_BYTES, self.storage.size - start)))
            self._start = start
        return self._buffer[start - self._start : start - self._start + size]

    def varint(self, start: int) -> tuple[int, int]:
        """Its value, and where it ends."""
        value = 0
        for index, byte in enumerate(self.read(start, max(1, min(_LONGEST_VARINT, self.storage.size - start)))):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value % 2**64, start + index + 1
        self.storage.require(start, _LONGEST_VARINT)
        raise self.damaged(start, "a number doesn't end")

    def field(self, position: int) -> Field:
        """It may claim to end past the file."""
        tag, start = self.varint(position)
        number, wire = tag >> 3, tag & 7
        if number and wire == VARINT:
            value, stop = self.varint(start)
            return Field(number, wire, start, stop, _signed(value))
        if number and wire == BYTES:
            length, start = self.varint(start)
            return Field(number, wire, start, start + length)
        if number and wire in WIDTHS:
            return Field(number, wire, start, start + WIDTHS[wire])
        raise self.damaged(position, "no field starts there")

    def fields(self, message: Field) -> Iterator[Field]:
        position = self._delimited(message).start
        while position < message.stop:
            self.steps.spend()
            field = self.field(position)
            if field.stop > message.stop:
                if message is self.whole:
                    self.storage.require(field.start, field.stop - field.start)
                raise self.damaged(position, "a field is longer than the message that holds it")
            yield field
            position = field.stop

    def grouped(self, message: Field, *numbers: int) -> list[list[Field]]:
        """A list of the fields with each of these numbers."""
        groups: dict[int, list[Field]] = {number: [] for number in numbers}
        for field in self.fields(message):
            if field.number in groups:
                self.steps.spend(3)
                groups[field.number].append(field)
        return list(groups.values())

    def _delimited(self, field: Field) -> Field:
        if field.wire != BYTES:
            raise self.damaged(field.start, "there is a number in the place of text or a message")
        return field

    def content(self, *fields: Field) -> bytes:
        """Of the last field, which by the protocol replaces the others. Empty if there is none."""
        if not fields:
            return b""
        _, _, start, stop, _ = self._delimited(fields[-1])
        self.text_bytes.spend(stop - start)
        return self.read(start, stop - start)

    def text(self, *fields: Field) -> str:
        return self.content(*fields).decode(errors="backslashreplace")

    def integers(self, field: Field) -> Iterator[int]:
        """Of a repeated field, packed or not."""
        position = field.start
        while position < field.stop:
            value, position = self.varint(position)
            yield _signed(value)


def _signed(value: int) -> int:
    return value - (value >> 63 << 64)


def varint_in(data: bytes, start: int) -> tuple[int, int]:
    """As `Wire.varint`, for bytes in memory. Bad ones raise what `parsing` reports."""
    value = data[start]
    if value < 0x80:
        return value, start + 1
    value &= 0x7F
    for index in range(1, _LONGEST_VARINT):
        byte = data[start + index]
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("a number doesn't end")


def decoded(message: bytes, steps: limits.Budget) -> tuple[dict[int, int], dict[int, list[bytes]]]:
    """A small message at once, which is several times quicker: its unsigned numbers, and its texts and messages."""
    steps.spend(1 + len(message) // 2)
    numbers, contents, position = dict[int, int](), dict[int, list[bytes]](), 0
    while position < len(message):
        tag, position = varint_in(message, position)
        if tag & 7 == VARINT:
            numbers[tag >> 3], position = varint_in(message, position)
        elif tag & 7 == BYTES:
            length, start = varint_in(message, position)
            position = start + length
            contents.setdefault(tag >> 3, []).append(message[start:position])
        else:
            start, position = position, position + WIDTHS[tag & 7]
            numbers[tag >> 3] = int.from_bytes(message[start:position], "little")
    if position > len(message):
        raise ValueError("a field is longer than the message that holds it")
    return numbers, contents


class Run(NamedTuple):
    start: int
    stop: int
    packed: bool  # if not, a tag of one byte lies between each value and the next


def add_run(runs: list[Run], field: Field) -> None:
    """Neighbours are joined, so that a million unpacked values don't make a million entries."""
    packed = field.wire == BYTES
    last = runs[-1] if runs and not packed and not runs[-1].packed else None
    if last and field.start == last.stop + 1 and field.stop - last.start <= _RUN_BYTES:
        runs[-1] = Run(last.start, field.stop, False)
    elif field.start < field.stop:
        runs.append(Run(field.start, field.stop, packed))


class Repeated:
    """The numbers of a repeated field. The first use makes an index, from which any part can be decoded."""

    def __init__(self, storage: Storage, runs: Sequence[Run], wire: int) -> None:
        self.path = storage.path
        self._storage, self._runs, self._width = storage, runs, WIDTHS.get(wire)

    @cached_property
    def _index(self) -> tuple[list[int], list[Run]]:
        """Short runs of whole values, and how many values come before each and in all."""
        firsts, pieces = [0], []
        for start, stop, packed in self._runs:
            while start < stop:
                end = min(start + _RUN_BYTES, stop)
                if end < stop and not self._width:
                    tail = self._storage.read(end - _LONGEST_VARINT, _LONGEST_VARINT)
                    end -= next((back for back, byte in enumerate(reversed(tail)) if byte < 0x80), 0)
                pieces.append(Run(start, end, packed))
                firsts.append(firsts[-1] + len(self._decode(pieces[-1])))
                start = end
        return firsts, pieces

    def _decode(self, run: Run) -> numpy.ndarray[Any, Any]:
        import numpy

        data = numpy.frombuffer(self._storage.read(run.start, run.stop - run.start), numpy.uint8)
        if self._width and not run.packed:
            data = numpy.delete(data, slice(self._width, None, self._width + 1))
        if len(data) % self._width if self._width else data[-1] >= 0x80:
            raise FormatError(f"{self.path}: the file is damaged at byte {run.stop:,}: a number doesn't end")
        if self._width:
            return data.view(f"<u{self._width}")
        stops = numpy.flatnonzero(data < 0x80) + 1
        lengths = numpy.diff(stops, prepend=0)
        places = numpy.arange(len(data)) - numpy.repeat(stops - lengths, lengths)
        digits = (data & 0x7F).astype(numpy.uint64) << (7 * places).astype(numpy.uint64)
        return numpy.add.reduceat(digits, stops - lengths)[:: 1 if run.packed else 2]

    def count(self) -> int:
        return self._index[0][-1]

    def read(self, start: int, stop: int) -> Iterator[numpy.ndarray[Any, Any]]:
        """The bits of these values as unsigned integers, a few at a time."""
        firsts, pieces = self._index
        while start < stop:
            number = bisect_right(firsts, start) - 1
            yield self._decode(pieces[number])[start - firsts[number] : stop - firsts[number]]
            start = firsts[number + 1]


class Numbers(Storage):
    """The bytes that a field of numbers would be as raw data. Counting them must wait: it reads them all."""

    def __init__(self, name: str, numbers: Repeated, dtype: DType, size: int) -> None:
        super().__init__(numbers.path, dtype.nbytes(size))
        self._name, self._numbers, self._block = name, numbers, dtype.block_bytes
        self._is_six_bit = dtype.name.startswith("float6_")
        self._per_block = 4 if self._is_six_bit else 2 if dtype.kind == "complex" else 1

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        import numpy

        if (found := self._numbers.count()) != (needed := self.size // self._block * self._per_block):
            raise FormatError(
                f"{self.path}: the file is damaged: {self._name!r} needs {needed:,} numbers, but has {found:,}. "
                f"To go on without it, use --exclude."
            )
        word = f"<u{max(1, self._block // self._per_block)}"
        for offset, size in zip(offsets, sizes, strict=True):
            first, count = offset // self._block * self._per_block, size // self._block * self._per_block
            parts = (part.astype(word).tobytes() for part in self._numbers.read(first, first + count))
            data = b"".join(parts)
            if self._is_six_bit:
                bits = numpy.unpackbits(numpy.frombuffer(data, "u1")[:, None], axis=1, count=6, bitorder="little")
                data = numpy.packbits(bits, bitorder="little").tobytes()
            out[:size], out = data, out[size:]
