"""The Storage interface, and its two simplest kinds: a part of another, and bytes in memory."""

from __future__ import annotations

import io
from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from tensorsmith.base.units import KIB
from tensorsmith.errors import ClosedError, FormatError
from tensorsmith.storage.spans import read_in_spans
from tensorsmith.storage.waiting import wait

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

# Python 3.14's default is 128 KiB. After reading that far ahead in a stream, going back means decoding again.
_READ_AHEAD_BYTES = 8 * KIB


class Network(NamedTuple):
    """How to keep a network busy. A request is slow to start, but all that is in flight must fit in memory."""

    requests: int  # at once
    chunk_bytes: int  # of buffers for each


class Storage(ABC):
    """Read-only bytes with a known size. Any number of threads may read at once."""

    __slots__ = ("path", "size")

    def __init__(self, path: str, size: int) -> None:
        self.path = path  # of the file that the bytes come from
        self.size = size

    @abstractmethod
    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        """Fill `out` with these runs, end to end. The caller has checked that they are inside."""

    @property
    def batch_key(self) -> Hashable | None:
        """Equal for storages that `read_batch` can read together. None for a stream, and where nothing is gained."""
        return None

    def read_batch(self, batch: Sequence[Self], offsets: Sequence[int], sizes: Sequence[int]) -> list[memoryview]:
        """One short run from each of some storages that have this one's `batch_key`.

        This default serves a storage that is its own key. One that wraps another passes the batch on.
        """
        return read_in_spans(self._read_span, offsets, sizes)

    def _read_span(self, offset: int, out: memoryview) -> None:
        if self.network:
            wait(0)  # raises after Ctrl-C, since a scattered batch may take many requests
        self.read_runs((offset,), (len(out),), out)

    @property
    def file_offset(self) -> int | None:
        """Where these bytes begin in the file, or None if it doesn't hold them as they are."""
        return None

    def mapped(self, offset: int, size: int) -> memoryview | None:
        """A range that is read only as it is touched, where that is possible. A write to it shows nowhere else."""
        return None

    @property
    def inner(self) -> Storage | None:
        """The storage that this one reads."""
        return None

    @property
    def network(self) -> Network | None:
        """None unless reads wait for one."""
        return None

    @property
    def sequential(self) -> Storage | None:
        """The storage around these bytes that can only be decoded from its start."""
        return None

    @property
    def stream_position(self) -> int:
        """About where in that storage they start. It is known without reading."""
        return 0

    def require(self, offset: int, size: int) -> None:
        if offset < 0 or size < 0 or offset + size > self.size:
            raise FormatError(
                f"{self.path}: the file is truncated or damaged: it refers to bytes {offset:,} to "
                f"{offset + size:,} where there are {self.size:,}. If it was downloaded, fetch it again."
            )

    def read(self, offset: int, size: int) -> bytes:
        self.require(offset, size)
        data = bytearray(size)
        self.read_runs((offset,), (size,), memoryview(data))
        return bytes(data)

    def window(self, offset: int, size: int) -> Storage:
        self.require(offset, size)
        return Window(self, offset, size)

    def as_file(self) -> io.BufferedReader:
        """A file object with a position of its own, for libraries that want one."""
        return io.BufferedReader(_Cursor(self), _READ_AHEAD_BYTES)


def closed_error(path: str) -> ClosedError:
    return ClosedError(f"{path} is closed. Read its tensors, or copy() them, before closing it.")


class File(Storage):
    """A whole file, local or remote. `version` changes when its content does, and every read fails from then on."""

    version: str

    @property
    def file_offset(self) -> int:
        return 0

    @property
    def batch_key(self) -> Hashable:
        return self

    def require_unchanged(self) -> None:
        """Raise if it was written to since it was opened. A remote file finds that out only by reading."""

    @abstractmethod
    def close(self) -> None: ...


class Window(Storage):
    """A range of another storage."""

    __slots__ = ("_parent", "_start")

    def __init__(self, parent: Storage, start: int, size: int) -> None:
        self.path = parent.path
        self.size = size
        self._parent = parent
        self._start = start

    @property
    def start(self) -> int:
        return self._start

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        start = self.start
        self._parent.read_runs([start + offset for offset in offsets], sizes, out)

    @property
    def batch_key(self) -> Hashable | None:
        key = self._parent.batch_key
        return key and (Window, key)

    def read_batch(self, batch: Sequence[Self], offsets: Sequence[int], sizes: Sequence[int]) -> list[memoryview]:
        parents = [window._parent for window in batch]
        shifted = [window._start + offset for window, offset in zip(batch, offsets, strict=True)]
        return self._parent.read_batch(parents, shifted, sizes)

    @property
    def file_offset(self) -> int | None:
        outer = self._parent.file_offset
        return None if outer is None else outer + self.start

    @property
    def inner(self) -> Storage:
        return self._parent

    @property
    def network(self) -> Network | None:
        return self._parent.network

    @property
    def sequential(self) -> Storage | None:
        return self._parent.sequential

    @property
    def stream_position(self) -> int:
        return self._parent.stream_position + self._start

    def mapped(self, offset: int, size: int) -> memoryview | None:
        return self._parent.mapped(self.start + offset, size)


class InMemory(Storage):
    __slots__ = ("_data",)

    def __init__(self, path: str, data: bytes) -> None:
        super().__init__(path, len(data))
        self._data = data

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        data = memoryview(self._data)
        out[:] = b"".join(data[offset : offset + size] for offset, size in zip(offsets, sizes, strict=True))

    @property
    def batch_key(self) -> Hashable:
        return self


class _Cursor(io.RawIOBase):
    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self._storage.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: WriteableBuffer) -> int:
        out = memoryview(buffer).cast("B")[: max(0, self._storage.size - self._position)]
        if out:
            self._storage.read_runs((self._position,), (len(out),), out)
        self._position += len(out)
        return len(out)
