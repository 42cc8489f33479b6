"""The members of a zip archive, each as a Storage.

A checkpoint has a member for each tensor. The standard library's reader takes several times our time and
memory for each, and loads a directory of any size, so we read the directory ourselves.
"""

from __future__ import annotations

import struct
from collections.abc import Hashable, KeysView, Sequence
from typing import Self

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
_USUAL_HEADER_BYTES = 256  # enough for most local headers, with their names and torch's padding
_ENCRYPTED = 1
_STORED, _DEFLATED = 0, 8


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
            *_, count, size, offset = zip_layout.ZIP64_END.unpack_from(records)
            at = wide_at
    if (start := at - size) < 0:
        raise ValueError("a directory that is larger than the file")
    limits.ENTRIES.check(count, storage.path)
    limits.HEADER_BYTES.check(size, storage.path)
    return storage.read(start, size), count, start - offset


def _widened(values: tuple[int, int, int], directory: bytes, entry: int) -> list[int]:
    """The zip64 field of a directory entry has, in order, the values that didn't fit their own."""
    *_, name_length, extra_length, _, _ = _DIRECTORY_ENTRY.unpack_from(directory, entry)
    extra_start = entry + _DIRECTORY_ENTRY.size + name_length
    extra, at = directory[extra_start : extra_start + extra_length], 0
    kind, length = zip_layout.FIELD.unpack_from(extra)
    while kind != zip_layout.ZIP64_FIELD:
        at += zip_layout.FIELD.size + length
        kind, length = zip_layout.FIELD.unpack_from(extra, at)
    wide = list(struct.unpack_from(f"<{length // 8}Q", extra, at + zip_layout.FIELD.size))
    return [wide.pop(0) if value == zip_layout.SEE_ZIP64 else value for value in values]


def _name(raw: bytes, flags: int) -> str:
    if 0 in raw:
        raw = raw.partition(b"\0")[0]
    name = raw.decode() if flags & zip_layout.UTF8_NAMES or raw.isascii() else raw.decode("cp437")
    return name.replace("\\", "/")


class _MemberBytes(Window):
    """Finds its start on first use, so that listing an archive reads only its directory."""

    __slots__ = ("_header_offset",)

    def __init__(self, archive: Storage, header_offset: int, size: int) -> None:
        archive.require(header_offset, _LOCAL_HEADER.size + size)
        Window.__init__(self, archive, -1, size)
        self._header_offset = header_offset

    @property
    def start(self) -> int:
        if self._start < 0:
            header = self._parent.read(self._header_offset, _LOCAL_HEADER.size)
            start = self._header_offset + self._header_length(header)
            self._parent.require(start, self.size)
            self._start = start
        return self._start

    @property
    def stream_position(self) -> int:
        return self._parent.stream_position + self._header_offset

    def _header_length(self, header: bytes | memoryview) -> int:
        signature, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
        if signature != SIGNATURE:
            raise FormatError(f"{self.path}: the zip is damaged: no member starts at byte {self._header_offset:,}")
        length: int = _LOCAL_HEADER.size + name_length + extra_length
        return length

    @property
    def batch_key(self) -> Hashable | None:
        return self._parent.batch_key and (_MemberBytes, self._parent)

    def read_batch(self, batch: Sequence[Self], offsets: Sequence[int], sizes: Sequence[int]) -> list[memoryview]:
        """A member that is wanted whole is read with its header, which saves asking for that first."""
        archive = self._parent
        archives = [archive] * len(batch)
        if any(offsets) or [member.size for member in batch] != list(sizes):
            starts = [member.start + offset for member, offset in zip(batch, offsets, strict=True)]
            return archive.read_batch(archives, starts, sizes)
        starts = [member._header_offset for member in batch]
        lengths = [_USUAL_HEADER_BYTES + size for size in sizes]
        if max(starts) + max(lengths) > archive.size:
            lengths = [min(length, archive.size - start) for start, length in zip(starts, lengths, strict=True)]
        return list(map(_MemberBytes._content, batch, archive.read_batch(archives, starts, lengths)))

    def _content(self, record: memoryview) -> memoryview:
        """From bytes that begin with the local header. They fall short if that is unusually long."""
        start = self._header_length(record)
        end = start + self.size
        return record[start:end] if end <= len(record) else memoryview(self.read(0, self.size))


class Archive:
    """Keeps the directory as it is stored, and unpacks a member's entry again when that is opened."""

    def __init__(self, storage: Storage) -> None:
        self.storage = storage
        self.shadowed: list[str] = []  # appending to a zip can repeat a name, and the last one counts, as in NumPy
        self._entries: dict[str, int] = {}  # to offsets in the directory
        self._sizes: dict[int, int] = {}  # so that members of one size share the number
        try:
            self._directory, count, self._shift = _directory(storage)
            sizes, header_offsets = self._index(count)
        except FormatError:
            raise
        except (ValueError, IndexError, struct.error) as error:
            raise FormatError(
                f"{storage.path}: the zip is truncated or damaged: its directory, at the end of the file, "
                f"is missing or unreadable. If it was downloaded, fetch it again."
            ) from error
        self.start = min(header_offsets) + self._shift if header_offsets else 0  # the offset of the first member
        # Members may share their bytes, which takes a zip far past the thousandfold of deflate alone.
        limits.check_expansion(sum(sizes), storage.size, storage.path)

    def _index(self, count: int) -> tuple[list[int], list[int]]:
        """Check and record every entry. Gives the sizes and header offsets of the members that aren't shadowed."""
        directory, entries, most = self._directory, self._entries, limits.ENTRIES.value
        sizes: list[int] = []
        header_offsets: list[int] = []
        at = 0
        while at < len(directory):
            if len(sizes) == most:
                raise limits.ENTRIES.refusal(self.storage.path)
            signature, flags, _, _, stored_size, size, name_length, extra_length, comment_length, offset = (
                _DIRECTORY_ENTRY.unpack_from(directory, at)
            )
            if signature != b"PK\1\2":
                raise ValueError("no entry")
            if zip_layout.SEE_ZIP64 in (size, stored_size, offset):
                size, _, offset = _widened((size, stored_size, offset), directory, at)
            sizes.append(size)
            header_offsets.append(offset)
            name_start = at + _DIRECTORY_ENTRY.size
            name = _name(directory[name_start : name_start + name_length], flags)
            if name in entries:
                self.shadowed.append(name)
            entries[name] = at
            at = name_start + name_length + extra_length + comment_length
        if at != len(directory) or (count - len(sizes)) % 0x10000:  # without zip64, some writers let the count wrap
            raise ValueError("entries that don't match the end record")
        if self.shadowed:
            kept = list(map(self._entry, entries.values()))
            return [size for *_, size, _, _ in kept], [offset for *_, offset in kept]
        return sizes, header_offsets

    def _entry(self, at: int) -> tuple[int, int, int, int, int, int]:
        """Flags, method, CRC, size, stored size, and the offset of the local header before it is shifted."""
        _, flags, method, crc, stored_size, size, _, _, _, offset = _DIRECTORY_ENTRY.unpack_from(self._directory, at)
        if zip_layout.SEE_ZIP64 in (size, stored_size, offset):
            size, stored_size, offset = _widened((size, stored_size, offset), self._directory, at)
        return flags, method, crc, size, stored_size, offset

    @property
    def names(self) -> KeysView[str]:
        return self._entries.keys()

    @property
    def end(self) -> int:
        """The offset after the end record and its comment."""
        at = _end_offset(self.storage)
        comment_length: int = zip_layout.END.unpack(self.storage.read(at, zip_layout.END.size))[-1]
        return min(self.storage.size, at + zip_layout.END.size + comment_length)

    def open(self, name: str) -> Storage:
        at = self._entries.get(name)
        if at is None:
            raise FormatError(f"{self.storage.path}: the zip member {name!r} is missing")
        flags, method, crc, size, stored_size, offset = self._entry(at)
        if flags & _ENCRYPTED:
            raise FormatError(f"{self.storage.path}: the zip member {name!r} is encrypted")
        if method not in (_STORED, _DEFLATED):
            raise FormatError(
                f"{self.storage.path}: the zip member {name!r} is compressed with method {method}. "
                f"Only deflate is read, so unpack the archive and zip it again."
            )
        stored_size = self._sizes.setdefault(stored_size, stored_size)
        content: Storage = _MemberBytes(self.storage, offset + self._shift, stored_size)
        if method == _DEFLATED:
            content = Decoded(content, size)
        return Checked(content, name, crc) if crc else content  # torch writes 0 with checksums off
