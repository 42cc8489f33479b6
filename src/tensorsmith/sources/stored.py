"""Elements that lie in a file."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Self, final

from tensorsmith.base.layout import Layout
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.sources.source import Derived, Location, Source, sources_under
from tensorsmith.storage.base import Network, Storage
from tensorsmith.storage.spool import spooled


@final
class Stored(Source):
    __slots__ = ("_big_endian", "key", "storage")

    def __init__(self, storage: Storage, dtype: DType, *, key: str | None = None, big_endian: bool = False) -> None:
        self.dtype = dtype
        self.part = None
        self.storage = storage
        self.key = key
        self._big_endian = big_endian and dtype.block_bytes > 1

    @property
    def size(self) -> int:
        return self.storage.size // self.dtype.block_bytes * self.dtype.block_size

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        self.storage.read_runs(self.dtype.each_nbytes(starts), self.dtype.each_nbytes(counts), out)
        if self._big_endian:
            kernels.swap_bytes(out, self.dtype)

    @property
    def batch_key(self) -> Hashable | None:
        return None if self._big_endian else self.storage.batch_key

    def read_batch(self, batch: Sequence[Self], starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        dtypes = [stored.dtype for stored in batch]
        offsets = list(map(DType.nbytes, dtypes, starts)) if any(starts) else starts
        sizes = list(map(DType.nbytes, dtypes, counts))
        end = 0
        for run in self.storage.read_batch([stored.storage for stored in batch], offsets, sizes):
            start, end = end, end + len(run)
            out[start:end] = run

    def gather(self, layout: Layout, out: memoryview) -> None:
        """Each chunk of a transposed tensor has runs from all over its storage, and would decode all of a stream."""
        if self.sequential and 2 * len(layout.span) > self.size and (copy := spooled(self.storage)):
            Stored(copy, self.dtype, big_endian=self._big_endian).gather(layout, out)
        else:
            super().gather(layout, out)

    def chunk_bytes(self, layout: Layout) -> int:
        network = self.storage.network
        return max(super().chunk_bytes(layout), network.chunk_bytes if network else 0)

    @property
    def problem(self) -> None:
        return None

    @property
    def sequential(self) -> Storage | None:
        return self.storage.sequential

    def mapped(self, start: int, stop: int) -> memoryview | None:
        if self._big_endian:
            return None
        return self.storage.mapped(self.dtype.nbytes(start), self.dtype.nbytes(stop - start))

    def location(self, layout: Layout) -> Location:
        start = self.storage.file_offset
        data_start = None if start is None else start + self.dtype.nbytes(layout.offset)
        return Location(self.storage.path, self.key, start, self.size, layout.offset, data_start)

    @property
    def identity(self) -> Hashable:
        return self.storage, self.dtype.name, self._big_endian


def stored_under(source: Source) -> Iterator[Stored]:
    """The file ranges that a source reads in the end."""
    return (each for _, each in sources_under(source) if type(each) is Stored)


def network_under(source: Source) -> Network | None:
    """Judged by the first file that it reads."""
    return next((stored.storage.network for stored in stored_under(source)), None)


class ByteSwapped(Derived):
    """For writing big-endian files. Its bytes are not values to compute with."""

    __slots__ = ()

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        self.inner.read_runs(starts, counts, out)
        kernels.swap_bytes(out, self.dtype)


class SignFlipped(Derived):
    """Applies the conjugation or negation that PyTorch records as a flag beside unchanged data."""

    __slots__ = ("_conjugate", "_negate")

    def __init__(self, inner: Source, *, conjugate: bool, negate: bool) -> None:
        super().__init__(inner, inner.dtype)
        self._conjugate = conjugate and inner.dtype.kind == "complex"
        self._negate = negate

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        self.inner.read_runs(starts, counts, out)
        if self._conjugate:
            kernels.conjugate(out, self.dtype)
        if self._negate:
            kernels.negate(out, self.dtype)

    def location(self, layout: Layout) -> Location | None:
        return self.inner.location(layout)

    @property
    def identity(self) -> Hashable:
        return self.inner.identity, self._conjugate, self._negate
