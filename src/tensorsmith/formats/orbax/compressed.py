"""A compressed chunk, which is often a whole array, decoded as it is read.

Reading in order takes only a cursor with its window, which is *parked* between reads. An array that is cut into
columns has one for each column. If those are too many, or a read goes backwards, the chunk is decoded into a temporary
file, where it is held until its last element is read. So no order of reading decodes it over and over.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import count

from tensorsmith.base.units import KIB, MIB
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import FormatError
from tensorsmith.sources.source import Source
from tensorsmith.sources.stored import Stored
from tensorsmith.storage import tile_cache
from tensorsmith.storage.base import Storage
from tensorsmith.storage.compression import COMPRESSIONS, Compression, Cursor
from tensorsmith.storage.stream import fetched_ahead

# By zarr's names for them.
CODECS = {each.name: each for each in COMPRESSIONS if each.name in ("zstd", "gzip", "zlib")}

_PARKED_BYTES = 40 * MIB  # of all parked cursors together
_LARGEST_WINDOW = 2 * MIB  # of zstd, at the levels that Orbax uses
_CURSOR_BYTES = 640 * KIB  # besides its window


class _Parked:
    """The cursors that wait for their next read, the latest last."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._cursors: OrderedDict[Compressed, Cursor] = OrderedDict()
        self._nbytes = 0

    def take(self, chunk: Compressed) -> Cursor | None:
        with self._lock:
            if chunk in self._cursors:
                self._nbytes -= chunk.cursor_bytes
            return self._cursors.pop(chunk, None)

    def add(self, chunk: Compressed, cursor: Cursor) -> None:
        with self._lock:
            self.take(chunk)  # another thread's
            self._cursors[chunk] = cursor
            self._nbytes += chunk.cursor_bytes
            while self._nbytes > _PARKED_BYTES:
                self.take(next(iter(self._cursors)))

    def release_all(self, owner: Owner) -> None:
        with self._lock:
            for chunk in [chunk for chunk in self._cursors if chunk.owner is owner]:
                self.take(chunk)


_by_process: dict[int, _Parked] = {}  # a forked child could find its parent's lock taken


def _parked() -> _Parked:
    process = os.getpid()
    return _by_process.get(process) or _by_process.setdefault(process, _Parked())


class Owner:
    """Stands for a checkpoint, and frees what its chunks hold when that is closed."""

    def __init__(self) -> None:
        self.numbers = count()  # of its chunks

    def close(self) -> None:
        _parked().release_all(self)
        tile_cache.shared().release_all(self)


class Compressed(Source):
    __slots__ = ("_codec", "_encoded", "_is_begun", "_nbytes", "_number", "owner")

    def __init__(self, encoded: Storage, codec: Compression, dtype: DType, size: int, owner: Owner) -> None:
        super().__init__(dtype)
        self.owner = owner
        self._encoded, self._codec, self._nbytes = encoded, codec, dtype.nbytes(size)
        self._number = next(owner.numbers)
        self._is_begun = False

    @property
    def cursor_bytes(self) -> int:
        return _CURSOR_BYTES + min(self._nbytes, _LARGEST_WINDOW)

    @property
    def inputs(self) -> Sequence[Source]:
        return (Stored(self._encoded, DTYPES["uint8"]),)

    @property
    def problem(self) -> None:
        return None

    @property
    def sequential(self) -> Storage:
        return self._encoded.sequential or self._encoded

    def _new_cursor(self) -> Cursor:
        return Cursor(fetched_ahead(self._encoded) or self._encoded, self._codec)

    def _pieces(self, cursor: Cursor, stop: int) -> Iterator[bytes]:
        while cursor.position < stop:
            piece = cursor.read(stop - cursor.position)
            # Reading on at the end checks the checksum too, if there is one.
            if not piece or (cursor.position == self._nbytes and cursor.read(1)):
                raise FormatError(
                    f"{self._encoded.path}: a chunk doesn't decode to the {self._nbytes:,} bytes that its shape needs. "
                    f"If it was downloaded, fetch it again."
                )
            yield piece

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        self._encoded.read_runs((), (), out[:0])  # which fails if the file has changed, or is closed
        offsets, sizes = self.dtype.each_nbytes(starts), self.dtype.each_nbytes(counts)
        cursor = _parked().take(self)
        for number, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
            if cursor is None or cursor.position > offset:
                if offset and self._is_begun:
                    self._read_cached(offsets[number:], sizes[number:], out)
                    return
                cursor, self._is_begun = self._new_cursor(), True
            for _ in self._pieces(cursor, offset):
                pass
            for piece in self._pieces(cursor, offset + size):
                out[: len(piece)] = piece
                out = out[len(piece) :]
        if cursor and cursor.position < self._nbytes:
            _parked().add(self, cursor)

    def _read_cached(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        cache, key = tile_cache.shared(), tile_cache.Key(self.owner, b"", (self._number,))
        with cache.lock:
            tile = cache.get(key)
            if tile is None:
                pieces = self._pieces(self._new_cursor(), self._nbytes)
                tile = cache.add_large(key, pieces, self._nbytes, self._nbytes, is_shuffled=False)
            assert isinstance(tile.content, Storage), "a large tile is in the temporary file"
            tile.content.read_runs(offsets, sizes, out)
            if offsets[-1] + sizes[-1] == self._nbytes:
                cache.release(key)
