"""Checks a heap of strings before HDF5 sees it: heaps have no checksum, and HDF5 loops for ever on a damaged one."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING

from tensorsmith.errors import FormatError
from tensorsmith.storage.base import Storage

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

_SIGNATURE = b"GCOL\x01"
_HEADER_BYTES = 16  # of the heap, and of each object in it


class HeapChecking(io.RawIOBase):
    def __init__(self, storage: Storage) -> None:
        self.is_checking = True  # until datasets are read, whose values may look like a heap
        self.length_bytes = 8
        self._storage, self._file = storage, storage.as_file()

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: WriteableBuffer) -> int:
        start, count = self._file.tell(), self._file.readinto(buffer)
        if self.is_checking and memoryview(buffer).cast("B")[: len(_SIGNATURE)] == _SIGNATURE:
            self._check(start)
            self._file.seek(start + count)
        return count

    def _header(self, position: int) -> tuple[bool, int]:
        """Whether it is that of the free space, and the size that it states."""
        self._file.seek(position)
        header = self._file.read(_HEADER_BYTES)
        return header[:2] == bytes(2), int.from_bytes(header[8 : 8 + self.length_bytes], "little")

    def _check(self, start: int) -> None:
        _, size = self._header(start)
        self._storage.require(start, size)
        position, end = start + _HEADER_BYTES, start + size
        while position + _HEADER_BYTES <= end:
            is_free, size = self._header(position)
            step = size if is_free else _HEADER_BYTES + size + -size % 8
            if not 0 < step <= end - position:
                raise FormatError(f"{self._storage.path}: the heap of strings at byte {start:,} is damaged")
            position += step
