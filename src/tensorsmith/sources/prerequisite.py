"""A small value that takes a pass over whole tensors, and that a Source needs before its first chunk."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import Generic, Protocol, TypeVar

from tensorsmith.base.layout import Layout
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.sources.source import CHUNK_BYTES, Source
from tensorsmith.sources.view import View, tie_key

Partial = TypeVar("Partial")

_CHUNKS_IN_A_SHARE = 4
_starting = threading.Lock()


class Reduction(Hashable, Protocol[Partial]):
    def of_chunk(self, tensor: View, chunk: memoryview, /) -> Partial: ...

    def result(self, partials: Sequence[Partial], /) -> bytes:
        """From those of all chunks, in order."""


class _Pass(Generic[Partial]):
    """Every thread that needs the result takes shares of the work, so none is started and none idles."""

    def __init__(self, shares: Sequence[Callable[[], list[Partial]]]) -> None:
        self._shares = shares
        self._futures: list[Future[list[Partial]]] = [Future() for _ in shares]
        self._numbers = count()

    def partials(self) -> list[Partial]:
        while (number := next(self._numbers)) < len(self._shares):
            try:
                self._futures[number].set_result(self._shares[number]())
            except BaseException as error:  # the other shares are still taken, by whoever waits for them
                self._futures[number].set_exception(error)
                raise
        return [each for future in self._futures for each in future.result()]


class Prerequisite(Source, Generic[Partial]):
    """It is computed when it is first read, so the tensors are still in the page cache for their second pass."""

    __slots__ = ("_reduction", "_state", "_tensors")

    def __init__(self, reduction: Reduction[Partial], tensors: Sequence[View], dtype: DType) -> None:
        super().__init__(dtype)
        self._reduction, self._tensors = reduction, tensors
        self._state: bytes | _Pass[Partial] | None = None

    def _share(self, tensor: View, starts: range) -> list[Partial]:
        partials = []
        for start in starts:
            stop = min(tensor.size, start + starts.step)
            with Scratch(tensor.dtype.nbytes(stop - start)) as chunk:
                tensor.source.read_range(tensor.layout, start, stop, chunk)
                partials.append(self._reduction.of_chunk(tensor, chunk))
        return partials

    def _shares(self) -> list[Callable[[], list[Partial]]]:
        shares: list[Callable[[], list[Partial]]] = []
        for tensor in self._tensors:
            starts = range(0, tensor.size, max(1, int(CHUNK_BYTES / tensor.source.footprint)))
            most = max(1, len(starts)) if tensor.source.sequential else _CHUNKS_IN_A_SHARE
            shares += [partial(self._share, tensor, starts[at : at + most]) for at in range(0, len(starts), most)]
        return shares

    def _value(self) -> bytes:
        with _starting:
            state = self._state = self._state or _Pass(self._shares())
        if not isinstance(state, bytes):
            state = self._state = self._reduction.result(state.partials())
        return state

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        kernels.copy_runs(
            memoryview(self._value()), self.dtype.each_nbytes(starts), self.dtype.each_nbytes(counts), out
        )

    @property
    def inputs(self) -> Sequence[Source]:
        return [tensor.source for tensor in self._tensors]

    @property
    def identity(self) -> Hashable:
        return self._reduction, *map(tie_key, self._tensors)


def prerequisite(reduction: Reduction[Partial], tensors: Sequence[View], dtype: DType) -> View:
    """For a result of one element."""
    return View(Prerequisite(reduction, tensors, dtype), Layout.row_major((1,)))
