"""MessagePack as a tree in which each run of bytes is a window on the file.

The msgpack package would load those runs, even to skip them, so it is given only the other leaves.
"""

from __future__ import annotations

from itertools import islice
from typing import Any

from tensorsmith.base import extras, limits
from tensorsmith.base.units import KIB
from tensorsmith.errors import FormatError
from tensorsmith.storage.base import Storage

# Each maps a tag to the width of the length after it. With none, the tag's low four bits are the length.
_MAPS = {**dict.fromkeys(range(0x80, 0x90), 0), 0xDE: 2, 0xDF: 4}
_ARRAYS = {**dict.fromkeys(range(0x90, 0xA0), 0), 0xDC: 2, 0xDD: 4}
_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4}
_NUMBERS = {*range(0x80), 0xC2, 0xC3, *range(0xCA, 0xD4), *range(0xE0, 0x100)}
_NUMBERS_AT_ONCE = 64 * KIB


class _Parser:
    def __init__(self, storage: Storage) -> None:
        self._msgpack = extras.require("msgpack", "burn", f"{storage.path}: reading a Burn record")
        self._storage = storage
        self._file = storage.as_file()
        self._entries, self._bytes, self._steps = (
            limits.Budget(limit, storage.path) for limit in (limits.ENTRIES, limits.HEADER_BYTES, limits.STEPS)
        )
        self._deepest, self._longest_text = limits.NESTING.value, limits.HEADER_BYTES.value
        self.position = 0

    def _error(self, cause: str) -> FormatError:
        return FormatError(f"{self._storage.path}: {cause}. If it was downloaded, fetch it again.")

    def _peek(self, size: int) -> int:
        self._storage.require(self.position, size)
        self._file.seek(self.position)
        return int.from_bytes(self._file.read(size))

    def _length(self, tag: int, width: int) -> int:
        self.position += 1
        length = self._peek(width) if width else tag & 0x0F
        self.position += width
        self._storage.require(self.position, length)
        return length

    def _leaves(self, count: int, longest_text: int) -> list[Any]:
        self._file.seek(self.position)
        unpacker = self._msgpack.Unpacker(
            self._file, read_size=32 * min(count, KIB), max_str_len=longest_text, max_array_len=0, max_map_len=0
        )
        try:
            leaves = list(islice(unpacker, count))
        except (ValueError, self._msgpack.UnpackException) as error:
            raise self._error(f"its MessagePack is damaged near byte {self.position:,}") from error
        if len(leaves) < count:
            raise self._error("the file is truncated: it ends inside a value")
        self.position += unpacker.tell()
        self._bytes.spend(unpacker.tell())
        return leaves

    def _map(self, length: int, depth: int) -> dict[Any, Any]:
        mapping = {}
        for _ in range(length):
            (key,) = self._leaves(1, self._longest_text)
            if key in mapping:
                raise self._error(f"the file is damaged: the name {key!r} appears twice in one module")
            mapping[key] = self.node(depth + 1, key)
        return mapping

    def _array(self, length: int, depth: int, key: object) -> list[Any]:
        if key != "value" or not length or self._peek(1) not in _NUMBERS:
            return [self.node(depth + 1) for _ in range(length)]
        self._steps.spend(length // 2)
        numbers: list[Any] = []  # of a tensor in the old form, and too many to take one by one
        while len(numbers) < length:
            numbers += self._leaves(min(length - len(numbers), _NUMBERS_AT_ONCE), 0)
        return numbers

    def node(self, depth: int = 0, key: object = None) -> Any:
        self._entries.spend()
        if depth > self._deepest:
            raise limits.NESTING.refusal(self._storage.path)
        tag = self._peek(1)
        if tag in _MAPS:
            return self._map(self._length(tag, _MAPS[tag]), depth)
        if tag in _ARRAYS:
            return self._array(self._length(tag, _ARRAYS[tag]), depth, key)
        if tag not in _BYTES:
            return self._leaves(1, self._longest_text)[0]
        length = self._length(tag, _BYTES[tag])
        self.position += length
        return self._storage.window(self.position - length, length)


def parse(storage: Storage) -> tuple[Any, int]:
    """The tree, and how many bytes follow it."""
    parser = _Parser(storage)
    return parser.node(), storage.size - parser.position
