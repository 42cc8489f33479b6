"""Decoded tiles that have been read in part. A few stay in memory, and the rest wait in a temporary file.

A tile is what a format decodes in one go, such as a chunk of HDF5 or of zarr. One cache serves all files, so its
memory is bounded. Callers hold its lock while they use a tile.
"""

from __future__ import annotations

import os
import tempfile
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import IO, NamedTuple

from tensorsmith.base.layout import Shape
from tensorsmith.base.units import MIB
from tensorsmith.errors import StorageError
from tensorsmith.storage import system
from tensorsmith.storage.base import Storage

MEMORY_BYTES = 32 * MIB


class Key(NamedTuple):
    owner: object  # stands for the open file, whose tiles are released together
    dataset: bytes
    corner: Shape


@contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(
            f"can't keep decoded chunks in a temporary file: {error.strerror or error}. "
            f"Set TMPDIR to a folder with room for the dataset."
        ) from error


class _Slot(Storage):
    """A range of the temporary file."""

    def __init__(self, file: IO[bytes], start: int, size: int) -> None:
        super().__init__("a temporary file", size)
        self._file, self._start = file, start

    def write(self, pieces: Iterable[bytes | memoryview]) -> None:
        position = self._start
        for piece in pieces:
            with _explaining():
                system.write_at(self._file.fileno(), position, piece)
            position += len(piece)

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        with _explaining():
            if not system.read_runs(self._file.fileno(), [self._start + offset for offset in offsets], sizes, out):
                raise OSError("it ends early")


class Tile:
    """`unread` counts bytes. A job reads each once, so at zero the tile has served its purpose."""

    __slots__ = ("content", "is_shuffled", "unread")

    def __init__(self, content: memoryview | _Slot, unread: int, *, is_shuffled: bool = False) -> None:
        self.content = content
        self.unread = unread
        self.is_shuffled = is_shuffled


class TileCache:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._tiles: dict[Key, Tile] = {}
        self._in_memory: OrderedDict[Key, memoryview] = OrderedDict()  # the one that was used last comes last
        self._memory_bytes = 0
        self._spares: list[memoryview] = []  # a new buffer takes as long to fault in as to fill
        self._file: IO[bytes] | None = None
        self._file_bytes = 0
        self._free: defaultdict[int, list[_Slot]] = defaultdict(list)  # by size

    def get(self, key: Key) -> Tile | None:
        if key in self._in_memory:
            self._in_memory.move_to_end(key)
        return self._tiles.get(key)

    def buffer(self, size: int) -> memoryview:
        """Makes room for a tile. It gets pages of its own, since the allocator would keep some for each thread."""
        while self._in_memory and self._memory_bytes + size > MEMORY_BYTES:
            oldest, evicted = next(iter(self._in_memory.items()))
            self._tiles[oldest].content = self._written([evicted], len(evicted))
            self._leave_memory(oldest)
        if self._spares and len(self._spares[-1]) == size:
            return self._spares.pop()
        self._spares.clear()  # so that they never add to the peak
        return system.allocate_pages(size, huge=False)[:size]

    def add(self, key: Key, content: memoryview) -> Tile:
        """`content` comes from `buffer`."""
        self._in_memory[key] = content
        self._memory_bytes += len(content)
        self._tiles[key] = Tile(content, len(content))
        return self._tiles[key]

    def add_large(
        self, key: Key, pieces: Iterable[bytes | memoryview], size: int, unread: int, *, is_shuffled: bool
    ) -> Tile:
        """One that is never in memory whole."""
        self._tiles[key] = Tile(self._written(pieces, size), unread, is_shuffled=is_shuffled)
        return self._tiles[key]

    def release(self, key: Key) -> None:
        content = self._tiles.pop(key).content
        if isinstance(content, _Slot):
            self._free[content.size].append(content)
        else:
            self._leave_memory(key)
        self._close_if_unused()

    def release_all(self, owner: object) -> None:
        with self.lock:
            for key in [key for key in self._tiles if key.owner is owner]:
                self.release(key)
            self._spares.clear()
            self._close_if_unused()

    def _leave_memory(self, key: Key) -> None:
        self._spares.append(self._in_memory.pop(key))
        self._memory_bytes -= len(self._spares[-1])

    def _close_if_unused(self) -> None:
        if self._file and len(self._tiles) == len(self._in_memory):
            self._file.close()
            self._file, self._file_bytes = None, 0
            self._free.clear()

    def _written(self, pieces: Iterable[bytes | memoryview], size: int) -> _Slot:
        if self._file is None:
            with _explaining():
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        if self._free[size]:
            slot = self._free[size].pop()
        else:
            slot = _Slot(self._file, self._file_bytes, size)
            self._file_bytes += size
        slot.write(pieces)
        return slot


_by_process: dict[int, TileCache] = {}


def shared() -> TileCache:
    """This process's. A forked one must not share the temporary file with its parent."""
    process = os.getpid()
    return _by_process.get(process) or _by_process.setdefault(process, TileCache())
