"""A remote file. Requests are slow, so near runs are merged, far ones fetched at once, and small ones cached."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache

from tensorsmith.base.units import KIB, MIB
from tensorsmith.storage.base import File, Network, closed_error
from tensorsmith.storage.remote.store import Stat, Store
from tensorsmith.storage.waiting import in_threads

PAGE_BYTES = 128 * KIB
_GAP_BYTES = 32 * KIB
_LONGEST_MERGE = 1 * MIB
_REQUESTS_AT_ONCE = 8  # for one strided read

Run = tuple[int, memoryview]  # an offset, and where its bytes go


@lru_cache(maxsize=48)
def _page(file: RemoteFile, number: int) -> memoryview:
    page = memoryview(bytearray(min(PAGE_BYTES, file.size - number * PAGE_BYTES)))
    file.store.fetch(file.key, number * PAGE_BYTES, page)
    return page


def _merged(runs: list[Run]) -> Iterator[list[Run]]:
    group: list[Run] = []
    end = 0
    for offset, out in sorted(runs, key=lambda run: run[0]):
        if group and (offset > end + _GAP_BYTES or offset + len(out) - group[0][0] > _LONGEST_MERGE):
            yield group
            group, end = [], 0
        group.append((offset, out))
        end = max(end, offset + len(out))
    if group:
        yield group


class RemoteFile(File):
    def __init__(self, store: Store, key: str, stat: Stat) -> None:
        super().__init__(store.shown(key), stat.size)
        self.store, self.key, self.version = store, key, stat.version
        self._closed = False

    @property
    def network(self) -> Network | None:
        return self.store.network

    def close(self) -> None:
        self._closed = True

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        if self._closed:
            raise closed_error(self.path)
        runs = []
        for offset, size in zip(offsets, sizes, strict=True):
            if size:
                runs.append((offset, out[:size]))
            out = out[size:]
        if len(runs) == 1 and len(runs[0][1]) <= PAGE_BYTES:  # a header or a small tensor, whose neighbours come next
            self._read_pages(*runs[0])
            return
        groups = list(_merged(runs))
        if len(groups) == 1:
            self._read_group(groups[0])
        else:
            in_threads(self._read_group, groups, _REQUESTS_AT_ONCE)

    def _read_pages(self, offset: int, out: memoryview) -> None:
        while out:
            part = _page(self, offset // PAGE_BYTES)[offset % PAGE_BYTES :][: len(out)]
            out[: len(part)] = part
            offset, out = offset + len(part), out[len(part) :]

    def _read_group(self, group: list[Run]) -> None:
        if len(group) == 1:
            self.store.fetch(self.key, *group[0])
            return
        start = group[0][0]
        span = memoryview(bytearray(max(offset + len(out) for offset, out in group) - start))
        self.store.fetch(self.key, start, span)
        for offset, out in group:
            out[:] = span[offset - start :][: len(out)]
