"""GGUF's typed values. A string has a 64-bit length, and an array an element type and a 64-bit count."""

from __future__ import annotations

import io
import json
import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tensorsmith.base import limits
from tensorsmith.base.units import KIB
from tensorsmith.core.checkpoint import TypedText
from tensorsmith.errors import ArgumentError
from tensorsmith.storage.base import InMemory, Storage

STRING, ARRAY = 8, 9
KINDS = {
    "uint8": 0, "int8": 1, "uint16": 2, "int16": 3, "uint32": 4, "int32": 5, "uint64": 10, "int64": 11,
    "float32": 6, "float64": 12, "bool": 7, "string": STRING,
}  # fmt: skip
_NAMES = {kind: name for name, kind in KINDS.items()}
_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LONGEST_SHOWN_ARRAY = 64
_DEEPEST_ARRAY = 8
_WINDOW_BYTES = 256 * KIB
_BATCH = 4096
_LENGTH, _ARRAY_HEADER = struct.Struct("<Q"), struct.Struct("<IQ")


class Cursor:
    """Reads a header in order, a window at a time. `order` is struct's "<" or ">"."""

    def __init__(self, storage: Storage, order: str, position: int = 0) -> None:
        self.storage, self.order, self.position = storage, order, position
        self._window, self._window_start = b"", 0
        self._steps = limits.Budget(limits.STEPS, storage.path)

    def _reach(self, size: int) -> int:
        """Make the window hold the next `size` bytes, and give their offset in it."""
        if self.position + size > self._window_start + len(self._window):
            self.storage.require(self.position, size)
            limits.HEADER_BYTES.check(self.position + size, self.storage.path)
            length = min(max(size, _WINDOW_BYTES), self.storage.size - self.position)
            self._window, self._window_start = self.storage.read(self.position, length), self.position
        return self.position - self._window_start

    def take(self, size: int) -> bytes:
        at = self._reach(size)
        self.position += size
        return self._window[at : at + size]

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        data = self.take(count * struct.calcsize(code))
        return struct.unpack(f"{self.order}{count}{code}", data)

    def integer(self, code: str) -> int:
        return int(self.numbers(code)[0])

    def text(self) -> str:
        return self.take(self.integer("Q")).decode(errors="backslashreplace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind != ARRAY:
            return self.text() if kind == STRING else self.numbers(_CODES[kind])[0]
        return self.values(*self._array_header(depth), depth + 1)

    def values(self, kind: int, count: int, depth: int = 0) -> list[Any]:
        if kind in _CODES:
            return list(self.numbers(_CODES[kind], count))
        return self._texts(count) if kind == STRING else [self.value(kind, depth) for _ in range(count)]

    def _texts(self, count: int) -> list[str]:
        """`text` many times, but faster for those that lie within the window."""
        length_at = struct.Struct(f"{self.order}Q").unpack_from
        texts: list[str] = []
        while len(texts) < count:
            texts.append(self.text())
            window, at = self._window, self.position - self._window_start
            for _ in range(count - len(texts)):
                start = at + 8
                if start > len(window) or (stop := start + length_at(window, at)[0]) > len(window):
                    break
                texts.append(window[start:stop].decode(errors="backslashreplace"))
                at = stop
            self.position = self._window_start + at
        return texts

    def _array_header(self, depth: int) -> tuple[int, int]:
        if depth > _DEEPEST_ARRAY:
            raise ValueError("arrays that are nested too deeply")
        self._steps.spend(5)
        return self.integer("I"), self.integer("Q")

    def skip(self, kind: int, count: int = 1, depth: int = 0) -> None:
        if kind == ARRAY:
            for _ in range(count):
                self.skip(*self._array_header(depth), depth + 1)
        elif kind == STRING:
            self._skip_strings(count)
        else:
            self.position += count * struct.calcsize(_CODES[kind])
        self.storage.require(0, self.position)

    def _skip_strings(self, count: int) -> None:
        """A vocabulary makes this the one hot loop of listing a file."""
        length_at = struct.Struct(f"{self.order}Q").unpack_from
        while count:
            at = self._reach(8)
            window, last = self._window, len(self._window) - 8
            while count and at <= last:
                at += 8 + length_at(window, at)[0]
                count -= 1
            self.position = self._window_start + at

    def little_endian(self, kind: int) -> bytes:
        """The next value's bytes, from a big-endian file."""
        if kind == STRING:
            return string(self.take(self.integer("Q")))
        if kind != ARRAY:
            return self.take(struct.calcsize(_CODES[kind]))[::-1]
        kind, count = self._array_header(0)
        return _ARRAY_HEADER.pack(kind, count) + b"".join(self.little_endian(kind) for _ in range(count))


def string(data: bytes) -> bytes:
    return _LENGTH.pack(len(data)) + data


def utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise ArgumentError(f"GGUF holds only valid Unicode, and {text!r:.80} is not") from None


def _length(stored: Storage, order: str, kind: int) -> int:
    return int(struct.unpack(f"{order}Q", stored.read(4, 8))[0]) if kind == ARRAY else 0


class Value(TypedText):
    """A metadata value, with the place in its file that has its exact type and bytes."""

    kind: int
    is_new = False  # made for this output, and not read from a file
    _stored: Storage
    _order: str

    @classmethod
    def read(cls, cursor: Cursor, kind: int) -> Value:
        start = cursor.position
        cursor.skip(kind)
        return cls._over(cursor.storage.window(start, cursor.position - start), cursor.order, kind)

    @classmethod
    def _over(cls, stored: Storage, order: str, kind: int) -> Value:
        count = _length(stored, order, kind)
        if count > _LONGEST_SHOWN_ARRAY or (count and stored.size > _WINDOW_BYTES):
            value = cls(f"[{count:,} values]")
            value.is_abridged = True
        else:
            stored = InMemory(stored.path, stored.read(0, stored.size))
            content = Cursor(stored, order).value(kind)
            value = cls(content if kind == STRING else json.dumps(content, ensure_ascii=False))
        value.kind, value._stored, value._order = kind, stored, order
        return value

    @classmethod
    def of(cls, type_name: str, content: Any) -> Value:
        """A list makes an array of that type."""
        kind = KINDS[type_name]
        elements = content if isinstance(content, list) else [content]
        if kind == STRING:
            data = b"".join(string(utf8(each)) for each in elements)
        else:
            data = struct.pack(f"<{len(elements)}{_CODES[kind]}", *elements)
        if isinstance(content, list):
            kind, data = ARRAY, _ARRAY_HEADER.pack(kind, len(elements)) + data
        return cls._new(kind, data)

    @classmethod
    def of_strings(cls, batches: Iterable[Sequence[str]]) -> Value:
        """An array that is too long to be held as Python's objects."""
        data, count = io.BytesIO(), 0
        data.seek(_ARRAY_HEADER.size)
        for batch in batches:
            data.write(b"".join([_LENGTH.pack(len(text)) + text for text in map(str.encode, batch)]))
            count += len(batch)
        data.seek(0)
        data.write(_ARRAY_HEADER.pack(STRING, count))
        return cls._new(ARRAY, data.getvalue())

    @classmethod
    def of_numbers(cls, type_name: str, numbers: Sequence[float]) -> Value:
        kind = KINDS[type_name]
        batches = (numbers[start : start + _BATCH] for start in range(0, len(numbers), _BATCH))
        data = b"".join(struct.pack(f"<{len(batch)}{_CODES[kind]}", *batch) for batch in batches)
        return cls._new(ARRAY, _ARRAY_HEADER.pack(kind, len(numbers)) + data)

    @classmethod
    def _new(cls, kind: int, data: bytes) -> Value:
        value = cls._over(InMemory("metadata", data), "<", kind)
        value.is_new = True
        return value

    @property
    def length(self) -> int:
        """Of an array. 0 for anything else."""
        return _length(self._stored, self._order, self.kind)

    def elements(self) -> Iterator[Any]:
        """Of an array, one at a time."""
        cursor = Cursor(self._stored, self._order)
        kind, count = cursor.integer("I"), cursor.integer("Q")
        for start in range(0, count, _BATCH):
            yield from cursor.values(kind, min(_BATCH, count - start))

    @property
    def type_name(self) -> str | None:
        """Such as `uint32` or `string[]`. None for an array of arrays."""
        if self.kind != ARRAY:
            return _NAMES[self.kind]
        element = Cursor(self._stored, self._order).integer("I")
        return f"{_NAMES[element]}[]" if element in _NAMES else None

    def load(self) -> Any:
        return Cursor(self._stored, self._order).value(self.kind)

    def encoded(self) -> bytes:
        """With its type, little-endian."""
        if self._order == "<":
            data = self._stored.read(0, self._stored.size)
        else:
            data = Cursor(self._stored, ">").little_endian(self.kind)
        return struct.pack("<I", self.kind) + data
