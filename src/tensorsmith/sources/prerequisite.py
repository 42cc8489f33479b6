"""A value that takes a pass over whole tensors, and that a Source needs before its first chunk."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from tensorsmith.base.layout import Layout, Shape
from tensorsmith.base.units import KIB
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.sources.holdings import Holding, holdings
from tensorsmith.sources.source import Source
from tensorsmith.sources.team import Team
from tensorsmith.sources.view import View, tie_key
from tensorsmith.storage import system

_MOST_KEPT_BYTES = 1 * KIB  # a larger value lasts only while some thread works on its tensor
_starting = threading.Lock()


class Reduction(Hashable, Protocol):
    """Equal reductions compute the same."""

    def __call__(self, tensors: Sequence[View], team: Team, /) -> bytes | memoryview: ...


class Prerequisite(Source):
    """It is computed when it is first read, so the tensors are still in the page cache for their second pass."""

    __slots__ = ("_kept", "_reduction", "_team", "_tensors")

    def __init__(self, reduction: Reduction, tensors: Sequence[View], dtype: DType) -> None:
        super().__init__(dtype)
        self._reduction, self._tensors = reduction, tensors
        self._kept: bytes | None = None
        self._team: Callable[[], Team | None] | None = None  # a weak reference

    def value(self) -> memoryview:
        with _starting:
            if self._kept is not None:
                return memoryview(self._kept)
            team = self._team() if self._team else None
            if team is None or team.has_failed:
                team = Team()
                self._team = weakref.ref(team)
        before = holdings.held
        value = team.outcome(lambda: memoryview(self._reduction(self._tensors, team)))
        # A plain copy is never kept for good, since what it copies may be changed or closed.
        if len(value) <= _MOST_KEPT_BYTES and self._reduction is not _read_whole:
            self._kept, self._team = bytes(value), None
        else:
            # What was needed only to compute it is let go.
            holdings.held = before.including(Holding(self, team, len(value)))
        return value

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        kernels.copy_runs(self.value(), self.dtype.each_nbytes(starts), self.dtype.each_nbytes(counts), out)

    @property
    def inputs(self) -> Sequence[Source]:
        return [tensor.source for tensor in self._tensors]

    @property
    def identity(self) -> Hashable:
        return self._reduction, *map(tie_key, self._tensors)


def prerequisite(reduction: Reduction, tensors: Sequence[View], dtype: DType, shape: Shape = (1,)) -> View:
    return View(Prerequisite(reduction, tensors, dtype), Layout.row_major(shape))


def _read_whole(tensors: Sequence[View], team: Team) -> memoryview:
    (tensor,) = tensors
    nbytes = tensor.dtype.nbytes
    whole = system.allocate_pages(tensor.nbytes, huge=False)

    def read(start: int, stop: int) -> None:
        tensor.source.read_range(tensor.layout, start, stop, whole[nbytes(start) : nbytes(stop)])

    team.over_chunks(tensors, read)
    return whole


def holder(tensor: View) -> Prerequisite:
    """For a small tensor that every chunk of a large one needs. It is read once, and stays in memory meanwhile."""
    return Prerequisite(_read_whole, [tensor], tensor.dtype)
