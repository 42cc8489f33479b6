"""A record's MessagePack. Burn 0.13 and earlier list a tensor's numbers, which the msgpack package decodes in bulk."""

from __future__ import annotations

from itertools import islice
from typing import Any

from tensorsmith.base import extras, limits
from tensorsmith.base.units import KIB
from tensorsmith.formats.messagepack import Parser
from tensorsmith.storage.base import Storage

_NUMBERS = {*range(0x80), 0xC2, 0xC3, *range(0xCA, 0xD4), *range(0xE0, 0x100)}  # tags
_NUMBERS_AT_ONCE = 64 * KIB


class _RecordParser(Parser):
    def __init__(self, storage: Storage) -> None:
        super().__init__(storage)
        self._steps = limits.Budget(limits.STEPS, storage.path)

    def array(self, length: int, depth: int, key: object) -> list[Any]:
        if key != "value" or not length or self.peek(1)[0] not in _NUMBERS:
            return super().array(length, depth, key)
        self.storage.require(self.position, length)
        self._steps.spend(length // 2)
        numbers: list[Any] = []
        while len(numbers) < length:
            numbers += self._numbers(min(length - len(numbers), _NUMBERS_AT_ONCE))
        return numbers

    def _numbers(self, count: int) -> list[Any]:
        msgpack = extras.require("msgpack", "burn", f"{self.storage.path}: reading an old Burn record")
        self._file.seek(self.position)
        unpacker = msgpack.Unpacker(
            self._file, read_size=32 * min(count, KIB), max_str_len=0, max_array_len=0, max_map_len=0
        )
        try:
            numbers = list(islice(unpacker, count))
        except (ValueError, msgpack.UnpackException) as error:
            raise self.damaged() from error
        if len(numbers) < count:
            raise self.error("the file is truncated: it ends inside a value")
        self.position += unpacker.tell()
        self.text_bytes.spend(unpacker.tell())
        return numbers


def parse(storage: Storage) -> tuple[Any, int]:
    """The tree, and how many bytes follow it."""
    parser = _RecordParser(storage)
    return parser.value(), storage.size - parser.position
