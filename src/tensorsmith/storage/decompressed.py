"""A compressed file as a Storage, which is decoded twice: to survey it, and then for its tensors.

Only the survey tells its size. On the way it keeps the places where formats have their indexes, which are both ends
of the file, or of each member of a tar. So opening the content decodes no more.

Reading out of order costs what must be decoded again. gzip can resume from seek points, which the survey leaves.
The others start over, and if that goes on, the content is decoded once more into a temporary file.
"""

from __future__ import annotations

import sys
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from copy import copy
from operator import attrgetter

from tensorsmith.base.passes import Progress, side_pass
from tensorsmith.base.units import KIB, MIB
from tensorsmith.errors import StorageError
from tensorsmith.storage import tar
from tensorsmith.storage.allowance import KEPT_BYTES, Allowance
from tensorsmith.storage.base import Storage
from tensorsmith.storage.compression import Compression, Cursor
from tensorsmith.storage.spool import Spool
from tensorsmith.storage.stream import Stream, fetched_ahead

_EDGE_BYTES = 512 * KIB  # enough for the index of some thousands of tensors
_MOST_CURSORS = 32  # for the files of as many ranks, which are read in turns
_MOST_LARGE_CURSORS = 2  # each with a window of megabytes
_MOST_WASTED_PASSES = 3
_LEAST_WASTE = 256 * MIB  # worth a temporary file
_NOTHING = memoryview(bytearray())
_POSITION = attrgetter("position")


class _Kept:
    """Decoded ranges, added in rising order."""

    def __init__(self, allowance: Allowance) -> None:
        self._allowance = allowance
        self._starts: list[int] = []
        self._ranges: list[bytes] = []

    def add(self, start: int, data: bytes) -> None:
        if 0 < len(data) <= self._allowance.kept_bytes:
            self._allowance.kept_bytes -= len(data)
            self._starts.append(start)
            self._ranges.append(data)

    def at(self, offset: int) -> memoryview:
        """Empty unless that byte is kept."""
        number = bisect_right(self._starts, offset) - 1
        return memoryview(self._ranges[number])[offset - self._starts[number] :] if number >= 0 else _NOTHING


def _start_of(cursor: Cursor) -> bytes:
    head = b""
    while len(head) < tar.BLOCK_BYTES and (piece := cursor.read(tar.BLOCK_BYTES)):
        head += piece
    return head


class _Survey:
    """The first pass, as a file that only moves forward. It keeps all that is read, and the ends of what is skipped."""

    def __init__(
        self, encoded: Storage, compression: Compression, allowance: Allowance, progress: Progress | None
    ) -> None:
        self._progress, self._encoded_bytes = progress, encoded.size
        self.kept = _Kept(allowance)
        self.seek_points: list[Cursor] = []
        self._cursor, self._allowance = Cursor(encoded, compression, allowance.steps), allowance
        self._next_seek_point = allowance.seek_point_spacing if compression.can_resume else encoded.size + 1
        if tar.is_tar(_start_of(Cursor(encoded, compression, allowance.steps))):
            tar.walk(self, allowance.steps)
        self.seek(sys.maxsize)

    def _decode(self, most: int) -> bytes:
        cursor, allowance = self._cursor, self._allowance
        piece = cursor.read(most)
        allowance.decoded_bytes.spend(len(piece))
        if self._progress:
            self._progress(cursor.encoded_position, self._encoded_bytes)
        is_due = cursor.encoded_position >= self._next_seek_point
        if is_due and allowance.seek_points and not cursor.holds_input:
            self.seek_points.append(copy(cursor))
            self._next_seek_point = cursor.encoded_position + allowance.seek_point_spacing
            allowance.seek_points -= 1
        return piece

    def read(self, count: int) -> bytes:
        start, pieces = self.tell(), []
        while (wanted := start + count - self.tell()) > 0 and (piece := self._decode(wanted)):
            pieces.append(piece)
        data = b"".join(pieces)
        self.kept.add(start, data)
        return data

    def tell(self) -> int:
        return self._cursor.position

    def seek(self, offset: int) -> None:
        """As memory runs short, less is kept of each member, so that the headers of all still fit."""
        span, spare = offset - self.tell(), self._allowance.kept_bytes
        edge = min(_EDGE_BYTES, spare // 32)
        is_small = span <= max(2 * edge, spare - KEPT_BYTES // 2)  # such as a tokenizer
        self.read(span if is_small else edge)
        tail: deque[bytes] = deque()
        tail_bytes = 0
        while self.tell() < offset and (piece := self._decode(offset - self.tell())):
            tail.append(piece)
            tail_bytes += len(piece)
            while tail and tail_bytes - len(tail[0]) >= edge:
                tail_bytes -= len(tail.popleft())
        end = b"".join(tail)[max(0, tail_bytes - edge) :]
        self.kept.add(self.tell() - len(end), end)


class Decompressed(Stream):
    def __init__(self, encoded: Storage, compression: Compression, allowance: Allowance) -> None:
        self._compression = compression
        self._input = fetched_ahead(encoded) or encoded
        with side_pass("Decompressing") as progress:
            survey = _Survey(self._input, compression, allowance, progress)
        super().__init__(encoded, survey.tell())
        self._kept, self._seek_points = survey.kept, survey.seek_points
        self._cursors: list[Cursor] = []  # where recent reads stopped, the latest last
        self._wasted = 0  # bytes that were decoded only to get past them
        self._spool: Storage | None = None
        self._files = ExitStack()
        self._lock = threading.Lock()

    def close(self) -> None:
        with self._lock:
            self._cursors.clear()
            self._spool = None
            self._files.close()

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        self._encoded.read_runs((), (), _NOTHING)  # which fails if the file has changed, or is closed
        with self._lock:
            for offset, size in zip(offsets, sizes, strict=True):
                self._read(offset, out[:size])
                out = out[size:]

    def _read(self, offset: int, out: memoryview) -> None:
        while out and (kept := self._kept.at(offset)[: len(out)]):
            out[: len(kept)] = kept
            offset, out = offset + len(kept), out[len(kept) :]
        if not out:
            return
        if self._spool is None and self._wasted > max(_LEAST_WASTE, _MOST_WASTED_PASSES * self.size):
            self._cursors.clear()
            self._spool = Spool(self, self._pieces(self._new_cursor(), self.size), self._files)
        if self._spool is not None:
            self._spool.read_runs((offset,), (len(out),), out)
            return
        cursor = self._cursor_before(offset)
        self._wasted += offset - cursor.position
        for _ in self._pieces(cursor, offset):
            pass
        for piece in self._pieces(cursor, offset + len(out)):
            out[: len(piece)] = piece
            out = out[len(piece) :]
        self._cursors.append(cursor)

    def _pieces(self, cursor: Cursor, stop: int) -> Iterator[bytes]:
        while cursor.position < stop:
            piece = cursor.read(stop - cursor.position)
            if not piece:
                raise StorageError(f"{self.path} changed while it was being read. Try again when it is complete.")
            yield piece

    def _new_cursor(self) -> Cursor:
        return Cursor(self._input, self._compression)

    def _cursor_before(self, offset: int) -> Cursor:
        """The nearest. It is off the list until its read has succeeded."""
        behind = (each for each in self._cursors if each.position <= offset)
        nearest = max(behind, key=_POSITION, default=None)
        passed = bisect_right(self._seek_points, offset, key=_POSITION)
        seek_point = self._seek_points[passed - 1] if passed else None
        if nearest and (seek_point is None or nearest.position >= seek_point.position):
            self._cursors.remove(nearest)
            return nearest
        most = _MOST_CURSORS if self._compression.can_resume else _MOST_LARGE_CURSORS
        if len(self._cursors) == most:
            del self._cursors[0]
        return copy(seek_point) if seek_point else self._new_cursor()
