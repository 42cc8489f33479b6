"""A file in memory that keeps only the pages written to, so that its size costs nothing."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer, WriteableBuffer

_PAGE = 1024


class SparseFile(io.RawIOBase):
    def __init__(self) -> None:
        self.size = 0
        self._position = 0
        self._pages: dict[int, bytearray] = {}

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def _advance(self, view: memoryview) -> Iterator[tuple[int, int, memoryview]]:
        """Each part of `view`, after its page and its place in that page."""
        while view:
            page, start = divmod(self._position, _PAGE)
            part, view = view[: _PAGE - start], view[_PAGE - start :]
            self._position += len(part)
            yield page, start, part

    def write(self, data: ReadableBuffer) -> int:
        view = memoryview(data).cast("B")
        for page, start, part in self._advance(view):
            self._pages.setdefault(page, bytearray(_PAGE))[start : start + len(part)] = part
        self.size = max(self.size, self._position)
        return len(view)

    def readinto(self, buffer: WriteableBuffer) -> int:
        view = memoryview(buffer).cast("B")
        for page, start, part in self._advance(view):
            part[:] = self._pages.get(page, bytes(_PAGE))[start : start + len(part)]
        return len(view)

    def around(self, holes: Iterable[tuple[int, int]]) -> list[tuple[int, bytes]]:
        """All that is outside these (offset, size) ranges, as (offset, bytes)."""
        parts, start = [], 0
        for offset, size in (*sorted(holes), (self.size, 0)):
            if start < offset:
                self.seek(start)
                data = bytearray(offset - start)
                self.readinto(data)
                parts.append((start, bytes(data)))
            start = offset + size
        return parts
