"""For remote bytes that are read in order by one thread: each block is fetched once, and before it is needed."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from concurrent.futures import Future

from tensorsmith.base.units import KIB
from tensorsmith.storage.base import Storage
from tensorsmith.storage.waiting import Crew

_BLOCK_BYTES = 512 * KIB
_SMALL_READ = 32 * KIB  # such as a header, which says nothing of what is read next
# Both are for all storages together, so that memory is bounded.
_MOST_BLOCKS = 48
_MOST_AHEAD = 16


class _Blocks:
    """Those that were last used or asked for, the latest last."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.recent: OrderedDict[tuple[ReadAhead, int], Future[bytes]] = OrderedDict()


_by_process: dict[int, _Blocks] = {}  # a forked child would wait for ever on its parent's fetches


def _blocks() -> _Blocks:
    process = os.getpid()
    return _by_process.get(process) or _by_process.setdefault(process, _Blocks())


class ReadAhead(Storage):
    __slots__ = ("_inner",)

    def __init__(self, inner: Storage) -> None:
        super().__init__(inner.path, inner.size)
        self._inner = inner

    def _fetch(self, blocks: _Blocks, number: int, block: Future[bytes]) -> None:
        start = number * _BLOCK_BYTES
        try:
            block.set_result(self._inner.read(start, min(_BLOCK_BYTES, self.size - start)))
        except BaseException as error:
            with blocks.lock:  # so that a later read tries again
                blocks.recent.pop((self, number), None)
            block.set_exception(error)

    def _block(self, blocks: _Blocks, number: int) -> bytes:
        with blocks.lock:
            readers = len({self, *(storage for storage, _ in blocks.recent)})
            ahead = min(number, _MOST_AHEAD // readers)  # a read that stops early wastes no more than it used
            count = -(-self.size // _BLOCK_BYTES)
            for wanted in range(number, min(number + ahead + 1, count)):
                if (self, wanted) not in blocks.recent:
                    block = blocks.recent[self, wanted] = Future()
                    threading.Thread(target=Crew().run, args=(self._fetch, blocks, wanted, block), daemon=True).start()
                blocks.recent.move_to_end((self, wanted))
            block = blocks.recent[self, number]
            while len(blocks.recent) > _MOST_BLOCKS:
                blocks.recent.popitem(last=False)
        return block.result()

    def release(self, offset: int) -> None:
        """Drop the blocks that end at or before an offset."""
        blocks = _blocks()
        with blocks.lock:
            for storage, number in list(blocks.recent):
                if storage is self and min(self.size, (number + 1) * _BLOCK_BYTES) <= offset:
                    del blocks.recent[storage, number]

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        blocks = _blocks()
        if len(out) <= _SMALL_READ and (self, offsets[0] // _BLOCK_BYTES) not in blocks.recent:
            self._inner.read_runs(offsets, sizes, out)
            return
        self.release(offsets[0])
        for offset, size in zip(offsets, sizes, strict=True):
            end = offset + size
            while offset < end:
                number, inside = divmod(offset, _BLOCK_BYTES)
                part = memoryview(self._block(blocks, number))[inside : inside + end - offset]
                out[: len(part)] = part
                offset, out = offset + len(part), out[len(part) :]
