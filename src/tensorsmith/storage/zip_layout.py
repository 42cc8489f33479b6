"""Where each byte of an uncompressed zip archive goes, known from its members' names and sizes alone.

The checksums change no offset, so the members can be written first, in any order, and the headers last.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

ALIGNMENT = 64
LONGEST_NAME = 0xFFFF  # bytes of UTF-8

# A field of all ones means "see the zip64 record", so that value itself needs zip64 too.
SEE_ZIP64, _SEE_ZIP64_COUNT = 0xFFFF_FFFF, 0xFFFF
_ZIP64_FROM_BYTES, _ZIP64_FROM_COUNT = SEE_ZIP64, _SEE_ZIP64_COUNT

_PLAIN_VERSION, _ZIP64_VERSION = 20, 45
UTF8_NAMES = 1 << 11
_FIRST_DATE = 1 << 5 | 1  # 1980-01-01, since the real time would make outputs differ
_MADE_ON_UNIX = 3 << 8  # without which Info-ZIP takes the names for a DOS code page
_FILE_MODE = 0o100644 << 16
ZIP64_FIELD, _PADDING_FIELD = 1, 0x4246  # torch pads with the same field, and readers skip what they don't know

FIELD = struct.Struct("<HH")  # kind, length
# Version needed, flags, method, time, date, CRC, stored size, size, name length, extra length.
_DESCRIPTION = struct.Struct("<5H3I2H")
_ENTRY_TAIL = struct.Struct("<3H2I")  # comment length, disk, two kinds of attributes, offset
# Signature, length of the rest, two versions, two disks, two counts, the directory's size and offset.
ZIP64_END = struct.Struct("<4sQ2H2I4Q")
ZIP64_LOCATOR = struct.Struct("<4sIQI")  # signature, disk, offset of the zip64 end, disks
END = struct.Struct("<4s4H2IH")  # signature, two disks, two counts, the directory's size and offset, comment length


def _narrow(value: int) -> int:
    return value if value < _ZIP64_FROM_BYTES else SEE_ZIP64


def _zip64_field(*values: int) -> bytes:
    wide = b"".join(value.to_bytes(8, "little") for value in values if value >= _ZIP64_FROM_BYTES)
    return FIELD.pack(ZIP64_FIELD, len(wide)) + wide if wide else b""


class _Member(NamedTuple):
    name: bytes
    size: int
    header_offset: int

    def _description(self, crc: int, extra: bytes) -> bytes:
        version = _PLAIN_VERSION if max(self.size, self.header_offset) < _ZIP64_FROM_BYTES else _ZIP64_VERSION
        size = _narrow(self.size)
        return _DESCRIPTION.pack(version, UTF8_NAMES, 0, 0, _FIRST_DATE, crc, size, size, len(self.name), len(extra))

    def local_header(self, crc: int) -> bytes:
        extra = _zip64_field(self.size, self.size)
        unpadded_end = self.header_offset + 4 + _DESCRIPTION.size + len(self.name) + len(extra) + FIELD.size
        padding = -unpadded_end % ALIGNMENT
        extra += FIELD.pack(_PADDING_FIELD, padding) + bytes(padding)
        return b"PK\3\4" + self._description(crc, extra) + self.name + extra

    def directory_entry(self, crc: int) -> bytes:
        extra = _zip64_field(self.size, self.size, self.header_offset)
        made_by = (_MADE_ON_UNIX | _ZIP64_VERSION).to_bytes(2, "little")
        tail = _ENTRY_TAIL.pack(0, 0, 0, _FILE_MODE, _narrow(self.header_offset))
        return b"PK\1\2" + made_by + self._description(crc, extra) + tail + self.name + extra


class ZipLayout:
    """`offsets` has the start of each member's data, and `size` is that of the whole archive."""

    def __init__(self, members: Iterable[tuple[str, int]]) -> None:
        """Takes (name, size). The caller has checked that each name fits LONGEST_NAME."""
        self.offsets: list[int] = []
        self._members: list[_Member] = []
        position = directory_size = 0
        for name, size in members:
            member = _Member(name.encode(), size, position)
            self._members.append(member)
            self.offsets.append(position + len(member.local_header(0)))
            position = self.offsets[-1] + size
            directory_size += len(member.directory_entry(0))
        self._directory_offset = position
        self._ending = _ending(len(self._members), directory_size, position)
        self.size = position + directory_size + len(self._ending)

    def headers(self, crcs: Sequence[int]) -> Iterator[tuple[int, bytes]]:
        """Every byte that is not a member's data, as (offset, bytes), given each member's CRC-32."""
        directory = bytearray()
        for member, crc in zip(self._members, crcs, strict=True):
            yield member.header_offset, member.local_header(crc)
            directory += member.directory_entry(crc)
        yield self._directory_offset, bytes(directory + self._ending)


def _ending(count: int, size: int, offset: int) -> bytes:
    """The records that follow a directory of this size and at this offset."""
    short_count = count if count < _ZIP64_FROM_COUNT else _SEE_ZIP64_COUNT
    end = END.pack(b"PK\5\6", 0, 0, short_count, short_count, _narrow(size), _narrow(offset), 0)
    if count < _ZIP64_FROM_COUNT and offset + size < _ZIP64_FROM_BYTES:
        return end
    rest = ZIP64_END.size - 12
    wide_end = ZIP64_END.pack(b"PK\6\6", rest, _ZIP64_VERSION, _ZIP64_VERSION, 0, 0, count, count, size, offset)
    return wide_end + ZIP64_LOCATOR.pack(b"PK\6\7", 0, offset + size, 1) + end
