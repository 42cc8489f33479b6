"""A temporary copy of a stream that is read out of order, as when every chunk of a tensor is from all over it."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from tensorsmith.base.units import MIB
from tensorsmith.errors import StorageError
from tensorsmith.storage import system
from tensorsmith.storage.base import Storage


class Spool(Storage):
    def __init__(self, stream: Storage, pieces: Iterable[bytes], files: ExitStack) -> None:
        from tempfile import TemporaryFile, gettempdir

        super().__init__(stream.path, stream.size)
        with system.explaining(f"decode a part of {stream.path} in the folder that TMPDIR names,", gettempdir()):
            self._descriptor = files.enter_context(TemporaryFile(buffering=0)).fileno()  # noqa: SIM115
            start = 0
            for piece in pieces:
                system.write_at(self._descriptor, start, piece)
                start += len(piece)

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        if not system.read_runs(self._descriptor, offsets, sizes, out):
            raise StorageError(f"the temporary copy of a part of {self.path} was cut short")


class _Spools(threading.local):
    files: ExitStack | None = None  # None outside `spooling`

    def __init__(self) -> None:
        self.made: dict[Storage, Storage] = {}


_this_thread = _Spools()


@contextmanager
def spooling() -> Iterator[None]:
    """In this block and thread, `spooled` makes copies. They go when it ends."""
    outer = _this_thread.files, _this_thread.made
    try:
        with ExitStack() as _this_thread.files:
            _this_thread.made = {}
            yield
    finally:
        _this_thread.files, _this_thread.made = outer


def spooled(stream: Storage) -> Storage | None:
    """The same bytes, to be read in any order. None outside `spooling`, where they won't be needed again."""
    if _this_thread.files is not None and stream not in _this_thread.made:
        pieces = (stream.read(start, min(MIB, stream.size - start)) for start in range(0, stream.size, MIB))
        _this_thread.made[stream] = Spool(stream, pieces, _this_thread.files)
    return _this_thread.made.get(stream)
