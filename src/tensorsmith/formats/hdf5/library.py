"""h5py itself, its errors, and a file that it has open. Only a file known to be HDF5 leads here."""

from __future__ import annotations

import traceback
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorsmith.base import extras
from tensorsmith.base.units import MIB
from tensorsmith.errors import FormatError, TensorsmithError
from tensorsmith.formats.base import Input
from tensorsmith.formats.hdf5.heaps import HeapChecking
from tensorsmith.storage import tile_cache
from tensorsmith.storage.base import Storage, closed_error

h5py = extras.require("h5py", "hdf5", "Reading or writing HDF5")

# h5py has no class of its own. It raises SystemError when a file object fails under it.
H5PY_ERRORS = (OSError, RuntimeError, LookupError, ValueError, TypeError, ArithmeticError, MemoryError, SystemError)

_CACHE_BYTES = 4 * MIB  # with less, the allocator hands a chunk's pages back and faults them in again
_CACHE_SLOTS = 521
# A dataset's cache lasts while it is open. One list serves all files, so its memory is bounded.
_open_datasets: deque[tuple[object, bytes, Any]] = deque(maxlen=2)


@contextmanager
def explaining(where: object, subject: str = "the file") -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # h5py's frames hold HDF5's objects. One that outlives the interpreter calls our file object, and crashes.
        traceback.clear_frames(error.__traceback__)
        if isinstance(error, TensorsmithError) or not isinstance(error, H5PY_ERRORS):
            raise
        state = "truncated" if "truncated" in str(error) else "damaged"
        raise FormatError(
            f"{where}: {subject} is {state}. HDF5 says: {error!s:.300}. If it was downloaded, fetch it again."
        ) from error


def decode(text: bytes) -> str:
    return text.decode(errors="backslashreplace")


class File:
    """It closes with the checkpoint."""

    def __init__(self, source: Input, storage: Storage) -> None:
        self.source = source
        self.storage = storage
        self.token = object()  # stands for it in the shared caches, without keeping it alive
        self._bytes = HeapChecking(storage)
        with explaining(storage.path):
            self._file = h5py.File(self._bytes, "r")
            self._bytes.length_bytes = self._file.id.get_create_plist().get_sizes()[1]
            self.has_user_block = bool(self._file.userblock_size)
        # Left open at exit, HDF5 would call the file object of an interpreter that is gone.
        self._close = weakref.finalize(self, self._file.close)
        source.scope.attach(self)

    def close(self) -> None:
        self._close()
        tile_cache.shared().release_all(self.token)

    def finish_listing(self) -> None:
        self._bytes.is_checking = False

    def root(self) -> Any:
        return h5py.h5g.open(self._file.id, b"/")

    def dataset(self, path: bytes, cache_bytes: int) -> Any:
        """`path` has hard links only."""
        if not self._close.alive:
            raise closed_error(self.storage.path)
        for owner, known, dataset in tuple(_open_datasets):
            if owner is self.token and known == path:
                return dataset
        access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
        # At a weight of 1, HDF5 would never evict a chunk that it has read in part.
        access.set_chunk_cache(_CACHE_SLOTS, max(_CACHE_BYTES, cache_bytes), 0.0)
        dataset = h5py.h5d.open(self._file.id, path, access)
        _open_datasets.append((self.token, path, dataset))
        return dataset
