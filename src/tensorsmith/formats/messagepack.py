"""MessagePack as a tree in which each run of bytes is a window on the file.

A value is a tag, then perhaps a big-endian length, then its content: https://github.com/msgpack/msgpack/blob/master/spec.md
The msgpack package would load those runs, even to skip them.
"""

from __future__ import annotations

import struct
from typing import Any

from tensorsmith.base import limits
from tensorsmith.errors import FormatError
from tensorsmith.storage.base import Storage

# Each maps a tag to the width of the length after it. With none, the length is the tag's distance from the first.
MAPS = {**dict.fromkeys(range(0x80, 0x90), 0), 0xDE: 2, 0xDF: 4}
ARRAYS = {**dict.fromkeys(range(0x90, 0xA0), 0), 0xDC: 2, 0xDD: 4}
_TEXTS = {**dict.fromkeys(range(0xA0, 0xC0), 0), 0xD9: 1, 0xDA: 2, 0xDB: 4}
_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
EXTENSIONS = {0xC7: 1, 0xC8: 2, 0xC9: 4}

FIXED_EXTENSIONS = {0xD4: 1, 0xD5: 2, 0xD6: 4, 0xD7: 8, 0xD8: 16}  # to the length itself
_CONSTANTS = {0xC0: None, 0xC2: False, 0xC3: True, **{number % 0x100: number for number in range(-0x20, 0x80)}}
_NUMBERS = {tag: struct.Struct(f">{code}") for tag, code in enumerate("fdBHIQbhiq", 0xCA)}


class Parser:
    """A format gives meaning to extension types, or reads some arrays its own way, by overriding a method."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.position = 0
        self.text_bytes = limits.Budget(limits.HEADER_BYTES, storage.path)
        self._file = storage.as_file()
        self._entries = limits.Budget(limits.ENTRIES, storage.path)
        self._deepest = limits.NESTING.value

    def error(self, cause: str) -> FormatError:
        return FormatError(f"{self.storage.path}: {cause}. If it was downloaded, fetch it again.")

    def damaged(self) -> FormatError:
        return self.error(f"its MessagePack is damaged near byte {self.position:,}")

    def peek(self, size: int) -> bytes:
        self.storage.require(self.position, size)
        self._file.seek(self.position)
        return self._file.read(size)

    def _take(self, size: int) -> bytes:
        data = self.peek(size)
        self.position += size
        return data

    def _length(self, tag: int, widths: dict[int, int]) -> int:
        return int.from_bytes(self._take(widths[tag])) if widths[tag] else tag - next(iter(widths))

    def _window(self, length: int) -> Storage:
        window = self.storage.window(self.position, length)
        self.position += length
        return window

    def value(self, depth: int = 0, key: object = None) -> Any:
        """The next one. `key` is its name in the map that holds it."""
        self._entries.spend()
        if depth > self._deepest:
            raise limits.NESTING.refusal(self.storage.path)
        (tag,) = self._take(1)
        if tag in MAPS:
            return self._map(self._length(tag, MAPS), depth)
        if tag in ARRAYS:
            return self.array(self._length(tag, ARRAYS), depth, key)
        if tag in _BYTES:
            return self._window(self._length(tag, _BYTES))
        if tag in EXTENSIONS or tag in FIXED_EXTENSIONS:
            length = FIXED_EXTENSIONS.get(tag) or self._length(tag, EXTENSIONS)
            return self.extension(self._take(1)[0], length, depth)
        return self._plain(tag)

    def _plain(self, tag: int) -> Any:
        if tag in _CONSTANTS:
            return _CONSTANTS[tag]
        if tag in _NUMBERS:
            return _NUMBERS[tag].unpack(self._take(_NUMBERS[tag].size))[0]
        if tag not in _TEXTS:
            raise self.damaged()
        length = self._length(tag, _TEXTS)
        self.storage.require(self.position, length)
        self.text_bytes.spend(length)
        try:
            return self._take(length).decode()
        except UnicodeError as error:
            raise self.damaged() from error

    def _key(self) -> Any:
        (tag,) = self._take(1)
        if tag not in _BYTES:
            return self._plain(tag)
        name = self._window(self._length(tag, _BYTES))
        self.text_bytes.spend(name.size)
        return name.read(0, name.size)

    def _map(self, length: int, depth: int) -> dict[Any, Any]:
        mapping = {}
        for _ in range(length):
            key = self._key()
            if key in mapping:
                raise self.error(f"the file is damaged: the name {key!r} appears twice in one module")
            mapping[key] = self.value(depth + 1, key)
        return mapping

    def array(self, length: int, depth: int, key: object) -> list[Any]:
        return [self.value(depth + 1) for _ in range(length)]

    def extension(self, code: int, length: int, depth: int) -> Any:
        """The value whose `length` bytes of content come next. One of an unknown type is just those bytes."""
        return self._window(length)
