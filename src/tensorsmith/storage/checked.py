"""A storage with a CRC, which can be checked from the reads that happen anyway, in any order."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple, Self, final

from zlib_ng import zlib_ng

from tensorsmith.base.units import MIB
from tensorsmith.errors import FormatError
from tensorsmith.storage.base import Network, Storage

_MOST_STRETCHES = 1024
_lock = threading.Lock()


class Crc(NamedTuple):
    """One kind, and what the formats that use it call the bytes that it covers."""

    of: Callable[[bytes | memoryview], int]
    combine: Callable[[int, int, int], int]  # from those of two stretches, and the second one's length
    part: str


_OF_ZIP = Crc(zlib_ng.crc32, zlib_ng.crc32_combine, "zip member")


class _Tally:
    """The CRCs of stretches that were read. Neighbours are joined as they meet."""

    __slots__ = ("by_end", "by_start", "bytes_read")

    def __init__(self) -> None:
        self.by_start: dict[int, tuple[int, int]] = {}  # to (end, CRC)
        self.by_end: dict[int, int] = {}  # to start
        self.bytes_read = 0

    def add(self, start: int, data: memoryview | bytes, kind: Crc) -> None:
        end, crc = start + len(data), kind.of(data)
        with _lock:
            if start in self.by_start or end in self.by_end or len(self.by_start) > _MOST_STRETCHES:
                return  # a repeat, or too scattered to be worth keeping
            if start in self.by_end:
                start = self.by_end.pop(start)
                crc = kind.combine(self.by_start[start][1], crc, len(data))
            if end in self.by_start:
                later_end, later_crc = self.by_start.pop(end)
                end, crc = later_end, kind.combine(crc, later_crc, later_end - end)
            self.by_start[start], self.by_end[end] = (end, crc), start


@final
class Checked(Storage):
    """Reads cost nothing extra until `watch()` is called."""

    __slots__ = ("_found", "_inner", "_on_failure", "_tally", "crc", "kind", "name")

    def __init__(self, inner: Storage, name: str, crc: int, kind: Crc = _OF_ZIP) -> None:
        self.path = inner.path
        self.size = inner.size
        self.name = name
        self._inner = inner
        self.crc = crc
        self.kind = kind
        self._on_failure: Literal["stop", "go on"] | None = None  # None unless it is watched
        self._tally: _Tally | None = None  # only while it is partly read, since a file may have very many
        self._found: int | None = None  # the CRC, once the reads have covered everything

    @property
    def inner(self) -> Storage:
        return self._inner

    @property
    def file_offset(self) -> int | None:
        return self._inner.file_offset

    @property
    def network(self) -> Network | None:
        return self._inner.network

    @property
    def sequential(self) -> Storage | None:
        return self._inner.sequential

    @property
    def stream_position(self) -> int:
        return self._inner.stream_position

    def mapped(self, offset: int, size: int) -> memoryview | None:
        return self._inner.mapped(offset, size)

    def watch(self, *, stop_on_failure: bool) -> None:
        """With `stop_on_failure`, the read that completes a wrong CRC raises, and so does each later one."""
        self._tally = self._found = None
        self._on_failure = "stop" if stop_on_failure else "go on"

    def unwatch(self) -> None:
        self._on_failure = self._tally = self._found = None

    @property
    def is_watched(self) -> bool:
        return self._on_failure is not None

    @property
    def is_mostly_read(self) -> bool:
        return self._found is not None or (self._tally is not None and 2 * self._tally.bytes_read > self.size)

    @property
    def uncovered_bytes(self) -> int:
        """What `check` would have to read."""
        covered = sum(end - start for start, (end, _) in self._tally.by_start.items()) if self._tally else 0
        return self.size - covered if self._found is None else 0

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        self._inner.read_runs(offsets, sizes, out)
        if self._on_failure and out:
            self._record(offsets[0] if len(offsets) == 1 else None, out)

    @property
    def batch_key(self) -> Hashable | None:
        key = self._inner.batch_key
        return key and (Checked, key)

    def read_batch(self, batch: Sequence[Self], offsets: Sequence[int], sizes: Sequence[int]) -> list[memoryview]:
        runs = self._inner.read_batch([checked._inner for checked in batch], offsets, sizes)
        for checked, offset, run in zip(batch, offsets, runs, strict=True):
            if checked._on_failure and run:
                checked._record(offset, run)
        return runs

    def _record(self, offset: int | None, data: memoryview) -> None:
        """Take account of a watched read. `offset` is None for one of several runs."""
        if self._found is None:
            is_whole = offset == 0 and len(data) == self.size
            crc = self.kind.of(data) if is_whole else self._add_to_tally(offset, data)
            if crc is None:
                return
            self._found, self._tally = crc, None
        if self._found != self.crc and self._on_failure == "stop":
            raise ChecksumError(self)

    def _add_to_tally(self, offset: int | None, data: memoryview) -> int | None:
        """Gives the CRC of the whole, if this read completes it."""
        with _lock:
            tally = self._tally = self._tally or _Tally()
            tally.bytes_read += len(data)
        if offset is None:
            return None
        tally.add(offset, data, self.kind)
        end, crc = tally.by_start.get(0, (0, 0))
        return crc if end == self.size else None

    def _complete_crc(self) -> int:
        known = dict(self._tally.by_start) if self._tally else {}
        position = crc = 0
        while position < self.size:
            if position in known:
                end, part = known[position]
            else:
                end = min([position + MIB, self.size, *(start for start in known if start > position)])
                part = self.kind.of(self._inner.read(position, end - position))
            position, crc = end, self.kind.combine(crc, part, end - position)
        return crc

    def check(self) -> None:
        """Raise if the CRC is wrong, reading only what the watched reads didn't cover."""
        found = self._complete_crc() if self._found is None else self._found
        if found != self.crc:
            raise ChecksumError(self)


def checked_under(storage: Storage | None) -> Checked | None:
    """The storage whose checksum covers these bytes."""
    while storage is not None and type(storage) is not Checked:
        storage = storage.inner
    return storage


class ChecksumError(FormatError):
    def __init__(self, storage: Checked) -> None:
        super().__init__(
            f"{storage.path}: the file is damaged: the {storage.kind.part} {storage.name!r} fails its CRC checksum."
        )
        self.storage = storage
