"""The wire format of Protocol Buffers, walked in place: a field's content is read only when it is asked for."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.units import KIB
from tensorsmith.errors import FormatError
from tensorsmith.storage.base import Storage

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
WIDTHS = {FIXED64: 8, FIXED32: 4}
LONGEST_VARINT = 10
_BUFFER_BYTES = 8 * KIB


class Field(NamedTuple):
    number: int
    wire: int
    start: int  # of its content
    stop: int
    value: int = 0  # of a varint, as an int64


class Wire:
    def __init__(self, storage: Storage, steps_of_a_field: int = 1) -> None:
        self.storage = storage
        self._steps_of_a_field = steps_of_a_field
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
        at = start - self._start
        if 0 <= at < len(self._buffer) and self._buffer[at] < 0x80:  # as nearly all tags and most lengths are
            return self._buffer[at], start + 1
        data = self.read(start, max(1, min(LONGEST_VARINT, self.storage.size - start)))
        try:
            value, length = varint_in(data, 0)
        except (IndexError, ValueError):
            self.storage.require(start, LONGEST_VARINT)
            raise self.damaged(start, "a number doesn't end") from None
        return value % 2**64, start + length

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
            self.steps.spend(self._steps_of_a_field)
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
    for index in range(1, LONGEST_VARINT):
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
