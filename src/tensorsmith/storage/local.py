"""A file on a local or mounted disk."""

from __future__ import annotations

import os
import stat
import threading
import weakref
from collections.abc import Sequence

from tensorsmith.base.units import KIB
from tensorsmith.errors import StorageError
from tensorsmith.storage import system
from tensorsmith.storage.base import File, closed_error

# A process has only so many maps, and a checkpoint may have more small tensors than that.
_SMALLEST_MAP = 64 * KIB
_WIDEST_ELEMENT = 16  # bytes
_NOTHING = memoryview(bytearray())
# A checkpoint may span more files than a process may have open, so the oldest are closed and
# opened again on demand.
_MOST_OPEN_FILES = 96
_open_files: weakref.WeakKeyDictionary[LocalFile, None] = weakref.WeakKeyDictionary()
_open_files_lock = threading.RLock()


class _Descriptor:
    """Closes with its last reference, so never under a read that is in progress."""

    def __init__(self, number: int) -> None:
        self.number = number
        weakref.finalize(self, os.close, number)


class LocalFile(File):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(os.fspath(path), 0)
        self._absolute_path = os.path.join(os.getcwd(), path)
        self._descriptor: _Descriptor | None = None
        self._closed = False
        self._inode: int | None = None
        self._stamp: tuple[int, int] | None = None  # size and modification time, which every read checks
        self._open()
        self.version = str(self._stamp)  # without the inode, which differs between the mounts of one share

    def _open(self) -> _Descriptor:
        if self._closed:
            raise closed_error(self.path)
        with system.explaining("read", self.path):
            descriptor = _Descriptor(system.open_to_read(self._absolute_path))
            status = os.fstat(descriptor.number)
        if not stat.S_ISREG(status.st_mode):
            raise StorageError(f"can't read {self.path}: it is not a regular file")
        stamp = self._read(descriptor, (), (), _NOTHING)
        if self._inode is None:
            self._inode, self._stamp, self.size = status.st_ino, stamp, stamp[0]
        elif (status.st_ino, stamp) != (self._inode, self._stamp):
            raise self._changed()
        with _open_files_lock:
            self._descriptor = descriptor
            _open_files[self] = None
            if len(_open_files) > _MOST_OPEN_FILES:
                next(iter(_open_files))._release()
        return descriptor

    def _release(self) -> None:
        with _open_files_lock:
            self._descriptor = None
            _open_files.pop(self, None)

    def _changed(self) -> StorageError:
        return StorageError(f"{self.path} changed while it was being read. Wait until it is written, and try again.")

    def _read(
        self, descriptor: _Descriptor, offsets: Sequence[int], sizes: Sequence[int], out: memoryview
    ) -> tuple[int, int]:
        try:
            stamp = system.read_runs(descriptor.number, offsets, sizes, out)
        except OSError as error:
            raise system.failure("read", self.path, error) from error
        if stamp is None:
            raise self._changed()
        return stamp

    def require_unchanged(self) -> None:
        self.read_runs((), (), _NOTHING)

    def close(self) -> None:
        self._closed = True
        self._release()

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        if self._read(self._descriptor or self._open(), offsets, sizes, out) != self._stamp:
            raise self._changed()

    def mapped(self, offset: int, size: int) -> memoryview | None:
        if size < _SMALLEST_MAP:
            lead = offset % _WIDEST_ELEMENT  # so that it is aligned just when a map would be
            copy = memoryview(bytearray(lead + size))[lead:]
            self.read_runs((offset,), (size,), copy)
            return copy.toreadonly()
        self.require_unchanged()
        descriptor = self._descriptor or self._open()
        return system.map_file(descriptor.number, offset, size)
