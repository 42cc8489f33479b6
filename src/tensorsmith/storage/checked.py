"""A storage with a CRC-32, which can be checked from the reads that happen anyway, in any order."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from tensorsmith.errors import FormatError
from tensorsmith.storage.base import Storage
from tensorsmith.units import MIB

_MOST_STRETCHES = 1024
_lock = threading.Lock()


class _Tally:
    """The CRCs of stretches that were read. Neighbours are joined as they meet."""

    __slots__ = ("by_end", "by_start", "bytes_read", "stops_on_failure")

    def __init__(self, stops_on_failure: bool) -> None:
        self.by_start: dict[int, tuple[int, int]] = {}  # to (end, CRC)
        self.by_end: dict[int, int] = {}  # to start
        self.bytes_read = 0
        self.stops_on_failure = stops_on_failure

    def add(self, start: int, data: memoryview | bytes) -> None:
        from zlib_ng import zlib_ng

        end, crc = start + len(data), zlib_ng.crc32(data)
        with _lock:
            if start in self.by_start or end in self.by_end or len(self.by_start) > _MOST_STRETCHES:
                return  # a repeat, or too scattered to be worth keeping
            if start in self.by_end:
                start = self.by_end.pop(start)
                crc = zlib_ng.crc32_combine(self.by_start[start][1], crc, len(data))
            if end in self.by_start:
                later_end, later_crc = self.by_start.pop(end)
                end, crc = later_end, zlib_ng.crc32_combine(crc, later_crc, later_end - end)
            self.by_start[start], self.by_end[end] = (end, crc), start


class Checked(Storage):
    """Reads cost nothing extra until `watch()` is called."""

    __slots__ = ("_crc", "_inner", "_tally", "name")

    def __init__(self, inner: Storage, name: str, crc: int) -> None:
        super().__init__(inner.path, inner.size)
        self.name = name
        self._inner = inner
        self._crc = crc
        self._tally: _Tally | None = None

    @property
    def checked(self) -> Checked:
        return self

    @property
    def file_offset(self) -> int | None:
        return self._inner.file_offset

    @property
    def request_bytes(self) -> int:
        return self._inner.request_bytes

    def mapped(self) -> memoryview | None:
        return self._inner.mapped()

    def watch(self, *, stop_on_failure: bool) -> None:
        """With `stop_on_failure`, the read that completes a wrong CRC raises."""
        self._tally = _Tally(stop_on_failure)

    def unwatch(self) -> None:
        self._tally = None

    @property
    def is_mostly_read(self) -> bool:
        return self._tally is not None and 2 * self._tally.bytes_read > self.size

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        self._inner.read_runs(offsets, sizes, out)
        if (tally := self._tally) is None or not out:
            return
        tally.bytes_read += len(out)
        if len(offsets) == 1 and self._whole_crc(tally) is None:
            tally.add(offsets[0], out)
            if tally.stops_on_failure and self._whole_crc(tally) not in (None, self._crc):
                raise ChecksumError(self)

    def _whole_crc(self, tally: _Tally) -> int | None:
        end, crc = tally.by_start.get(0, (0, 0))
        return crc if end == self.size else None

    def check(self) -> None:
        """Raise if the CRC is wrong, reading only what the watched reads didn't cover."""
        from zlib_ng import zlib_ng

        known, position, crc = dict(self._tally.by_start) if self._tally else {}, 0, 0
        while position < self.size:
            if position in known:
                end, part = known[position]
            else:
                end = min([position + MIB, self.size, *(start for start in known if start > position)])
                part = zlib_ng.crc32(self._inner.read(position, end - position))
            position, crc = end, zlib_ng.crc32_combine(crc, part, end - position)
        if crc != self._crc:
            raise ChecksumError(self)


class ChecksumError(FormatError):
    def __init__(self, storage: Checked) -> None:
        super().__init__(
            f"{storage.path}: the file is damaged: the zip member {storage.name!r} fails its CRC checksum."
        )
        self.storage = storage
