"""The members of a zip archive, each as a Storage.

A checkpoint has a member for each tensor. The standard library's reader takes several times our time and
memory for each, and loads a directory of any size, so we read the directory ourselves.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator, KeysView
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.errors import FormatError
from tensorsmith.storage import zip_layout
from tensorsmith.storage.base import Storage, Window
from tensorsmith.storage.checked import Checked
from tensorsmith.storage.decoded import Decoded

SIGNATURE = b"PK\3\4"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, name length, extra length
# Signature, flags, method, CRC, stored size, size, lengths of name, extra and comment, offset of the local header.
_DIRECTORY_ENTRY = struct.Struct("<4s4x2H4x3I3H8xI")
_LONGEST_COMMENT = 0xFFFF
_ENCRYPTED = 1
_STORED, _DEFLATED = 0, 8


class _Member(NamedTuple):
    flags: int
    method: int
    crc: int
    size: int
    stored_size: int
    header_offset: int


def _end_offset(storage: Storage) -> int:
    for comment_length in (0, _LONGEST_COMMENT):  # a comment is rare
        start = max(0, storage.size - zip_layout.END.size - comment_length)
        tail = storage.read(start, storage.size - start)
        if (at := tail.rfind(b"PK\5\6", 0, max(0, len(tail) - zip_layout.END.size + 4))) >= 0:
            return start + at
    raise ValueError("no end record")


def _directory(storage: Storage) -> tuple[bytes, int, int]:
    """The directory, its count, and what to add to its offsets, since anything may come before a zip."""
    at, locator = _end_offset(storage), zip_layout.ZIP64_LOCATOR
    *_, count, size, offset, _ = zip_layout.END.unpack(storage.read(at, zip_layout.END.size))
    if (wide_at := at - locator.size - zip_layout.ZIP64_END.size) >= 0:
        records = storage.read(wide_at, at - wide_at)
        if records.startswith(b"PK\6\6") and records[-locator.size :].startswith(b"PK\6\7"):
            at, (*_, count, size, offset) = wide_at, zip_layout.ZIP64_END.unpack_from(records)
    if (start := at - size) < 0:
        raise ValueError("a directory that is larger than the file")
    limits.ENTRIES.check(count, storage.path)
    limits.HEADER_BYTES.check(size, storage.path)
    return storage.read(start, size), count, start - offset


def _widened(values: tuple[int, ...], extra: bytes) -> list[int]:
    """The zip64 field has, in order, the values that didn't fit their own."""
    at = 0
    while (field := zip_layout.FIELD.unpack_from(extra, at))[0] != zip_layout.ZIP64_FIELD:
        at += zip_layout.FIELD.size + field[1]
    wide = list(struct.unpack_from(f"<{field[1] // 8}Q", extra, at + zip_layout.FIELD.size))
    return [wide.pop(0) if value == zip_layout.SEE_ZIP64 else value for value in values]


def _members(storage: Storage) -> Iterator[tuple[str, _Member]]:
    (directory, count, shift), at, entries = _directory(storage), 0, limits.Budget(limits.ENTRIES, storage.path)
    while at < len(directory):
        entries.spend()
        count -= 1
        signature, flags, method, crc, stored_size, size, name_length, extra_length, comment_length, offset = (
            _DIRECTORY_ENTRY.unpack_from(directory, at)
        )
        if signature != b"PK\1\2":
            raise ValueError("no entry")
        at += _DIRECTORY_ENTRY.size + name_length
        raw = directory[at - name_length : at].partition(b"\0")[0]
        name = raw.decode("utf-8" if flags & zip_layout.UTF8_NAMES or raw.isascii() else "cp437")
        if zip_layout.SEE_ZIP64 in (size, stored_size, offset):
            size, stored_size, offset = _widened((size, stored_size, offset), directory[at : at + extra_length])
        at += extra_length + comment_length
        yield name.replace("\\", "/"), _Member(flags, method, crc, size, stored_size, offset + shift)
    if at != len(directory) or count % 0x10000:  # without zip64, some writers let the count wrap
        raise ValueError("entries that don't match the end record")


class _MemberBytes(Window):
    """Finds its start on first use, so that listing an archive reads only its directory."""

    __slots__ = ("_header_offset",)

    def __init__(self, archive: Storage, member: _Member) -> None:
        archive.require(member.header_offset, _LOCAL_HEADER.size + member.stored_size)
        super().__init__(archive, -1, member.stored_size)
        self._header_offset = member.header_offset

    @property
    def start(self) -> int:
        if self._start < 0:
            header = self._parent.read(self._header_offset, _LOCAL_HEADER.size)
            signature, name_length, extra_length = _LOCAL_HEADER.unpack(header)
            if signature != SIGNATURE:
                raise FormatError(f"{self.path}: the zip is damaged: no member starts at byte {self._header_offset:,}")
            start = self._header_offset + len(header) + name_length + extra_length
            self._parent.require(start, self.size)
            self._start = start
        return self._start


class Archive:
    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.shadowed: list[str] = []  # appending to a zip can repeat a name, and the last one counts, as in NumPy
        self._members: dict[str, _Member] = {}
        try:
            for name, member in _members(storage):
                if name in self._members:
                    self.shadowed.append(name)
                self._members[name] = member
        except FormatError:
            raise
        except (ValueError, IndexError, struct.error) as error:
            raise FormatError(
                f"{storage.path}: the zip is truncated or damaged: its directory, at the end of the file, "
                f"is missing or unreadable. If it was downloaded, fetch it again."
            ) from error
        # Members may share their bytes, which takes a zip far past the thousandfold of deflate alone.
        limits.check_expansion(sum(member.size for member in self._members.values()), storage.size, storage.path)

    @property
    def names(self) -> KeysView[str]:
        return self._members.keys()

    @property
    def start(self) -> int:
        """The offset of the first member."""
        return min((member.header_offset for member in self._members.values()), default=0)

    @property
    def end(self) -> int:
        """The offset after the end record and its comment."""
        at = _end_offset(self.storage)
        comment_length: int = zip_layout.END.unpack(self.storage.read(at, zip_layout.END.size))[-1]
        return min(self.storage.size, at + zip_layout.END.size + comment_length)

    def open(self, name: str) -> Storage:
        member = self._members.get(name)
        if member is None:
            raise FormatError(f"{self.storage.path}: the zip member {name!r} is missing")
        if member.flags & _ENCRYPTED:
            raise FormatError(f"{self.storage.path}: the zip member {name!r} is encrypted")
        if member.method not in (_STORED, _DEFLATED):
            raise FormatError(
                f"{self.storage.path}: the zip member {name!r} is compressed with method {member.method}. "
                f"Only deflate is read, so unpack the archive and zip it again."
            )
        content: Storage = _MemberBytes(self.storage, member)
        if member.method == _DEFLATED:
            content = Decoded(content, member.size)
        return Checked(content, name, member.crc) if member.crc else content  # torch writes 0 with checksums off
