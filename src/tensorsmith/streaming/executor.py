"""Works through the chunks of tensors on threads.

The cuts depend on the tensors alone, and partial results are merged in order, so the outcome is
the same for any number of threads. A run returns only if it has worked through every element.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from math import prod
from typing import Generic, TypeAlias, TypeVar

from tensorsmith.base.passes import Advance, Progress, counter, side_pass
from tensorsmith.engines.scratch import keeping_large_buffers
from tensorsmith.errors import ArgumentError, TensorsmithError
from tensorsmith.sources.holdings import holdings
from tensorsmith.sources.source import CHUNK_BYTES
from tensorsmith.sources.stored import network_under
from tensorsmith.storage import system
from tensorsmith.storage.base import Network
from tensorsmith.storage.spool import spooling
from tensorsmith.storage.waiting import Crew, join
from tensorsmith.streaming.chunking import Batch, Operands, Stretch, Task, tasks_of

Result = TypeVar("Result")
# Given the numbers of some small items, does the work for each whole item and gives the results. None declines.
BatchWork: TypeAlias = Callable[[list[int]], Sequence[Result] | None]
_DEFAULT_THREADS = 8  # more than saturates a disk
_MOST_THREADS = 16  # each has a few MiB of buffers
_MOST_REQUESTS_FOR_LARGE_CHUNKS = 10
_MOST_WIDE_CHUNKS = 2
_NO_SLOT = nullcontext()
_BEFORE_ALL = -1  # as the number of a task


class _Outcome(Generic[Result]):
    """Of one task."""

    def __init__(self) -> None:
        self.elements = 0
        self.results: list[tuple[int, Result]] = []  # each with its item


class Executor:
    def __init__(self, threads: int | None = None, progress: Progress | None = None) -> None:
        if threads is not None and threads < 1:
            raise ArgumentError(f"threads must be at least 1, not {threads}")
        self.threads = min(threads or min(system.usable_cores(), _DEFAULT_THREADS), _MOST_THREADS)
        self._progress = progress
        self._is_default = threads is None
        self._lock = threading.Lock()
        self._done = self._total = 0

    def expect(self, nbytes: int) -> None:
        """Announce the bytes of several runs at once, so that progress moves steadily through them."""
        self._total = self._done + nbytes

    def run(
        self,
        items: Sequence[Operands],
        work: Callable[[int, int, int], Result],
        merge: Callable[[Result, Result], Result] | None = None,
        *,
        in_order: bool = False,
        on_one_thread: bool = False,
        batch_work: BatchWork[Result] | None = None,
    ) -> list[Result | None]:
        """Call `work(item number, start, stop)` for each chunk, given by its row-major positions.

        With `merge`, returns each item's results folded from first to last, and None for an empty item.
        With `in_order`, one item's chunks run one after another, and with `on_one_thread` all chunks do.
        `batch_work` is a shortcut for small items, and `work` does those that it declines.
        Of several errors, the earliest is raised.
        """
        ends = (*items[0], *items[-1]) if items else ()
        networks = [network for tensor in ends if (network := network_under(tensor.source))]
        threads = _requests_for(items, networks) if networks and self._is_default else self.threads
        tasks = tasks_of(items, in_order, is_waiting=bool(networks), may_reorder=not on_one_thread)
        with self._counting(items) as advance, keeping_large_buffers():
            return _Run(items, tasks, work, batch_work, merge, advance).finish(1 if on_one_thread else threads)

    @contextmanager
    def _counting(self, items: Sequence[Operands]) -> Iterator[Advance | None]:
        """A run that is no part of a job's count, such as a second look at a tensor, is a pass of its own."""
        sizes = (item[0].nbytes for item in items)
        if self._progress:
            self._total = max(self._total, self._done + sum(sizes))
            yield self.advance
        else:
            with side_pass("Reading") as progress:
                yield counter(progress, sum(sizes)) if progress else None

    def advance(self, nbytes: int) -> None:
        """Count bytes as done, here or elsewhere."""
        if self._progress:
            with self._lock:
                self._done += nbytes
                self._progress(self._done, self._total)


def _requests_for(items: Sequence[Operands], networks: Sequence[Network]) -> int:
    """More threads than cores help only to wait, and each keeps the buffers of a chunk."""
    allowed = min(network.requests for network in networks)
    allowed_for = max(CHUNK_BYTES, *(network.chunk_bytes for network in networks))  # bytes in a chunk
    tensors = (tensor for item in items for tensor in item)
    has_large_chunks = any(tensor.source.chunk_bytes(tensor.layout) > allowed_for for tensor in tensors)
    return min(allowed, _MOST_REQUESTS_FOR_LARGE_CHUNKS) if has_large_chunks else allowed


class _Run(Generic[Result]):
    def __init__(
        self,
        items: Sequence[Operands],
        tasks: Iterator[Task],
        work: Callable[[int, int, int], Result],
        batch_work: BatchWork[Result] | None,
        merge: Callable[[Result, Result], Result] | None,
        advance: Advance | None,
    ) -> None:
        self._items, self._work, self._merge, self._advance = items, work, merge, advance
        self._batch_work = batch_work
        self._tasks = tasks
        self._next_to_plan = 0
        self._last_items: dict[int, int] = {}  # by thread
        self._crew = Crew()
        self._lock = threading.Lock()
        self._errors_lock = threading.Lock()  # apart, since planning may hold the other while it waits for a network
        self._wide_slots = threading.Semaphore(_MOST_WIDE_CHUNKS)
        self._gil_slot = threading.Lock()
        self._results: list[Result | None] = [None] * len(items)
        self._unmerged: dict[int, _Outcome[Result]] = {}
        self._next_to_merge = 0
        self._elements_merged = 0
        self._errors: dict[int, BaseException] = {}  # by task
        self._give_up_from: float = float("inf")  # tasks from this number on are abandoned

    def finish(self, threads: int) -> list[Result | None]:
        """The calling thread works too, and starts a helper only when there is a task for it."""
        helpers: list[threading.Thread] = []
        try:
            first = self._take()
            while len(helpers) < threads - 1 and (task := self._take()):
                helpers.append(threading.Thread(target=self._crew.run, args=(self._drain, task), name="tensorsmith"))
                helpers[-1].start()
            self._drain(first)
            for helper in helpers:
                join(helper)
        except BaseException as error:  # Ctrl-C while waiting, or a thread that can't start
            self._fail(_BEFORE_ALL, error)
            for helper in filter(threading.Thread.is_alive, helpers):
                helper.join()
            raise
        if self._errors:
            raise self._errors[min(self._errors)]
        self._require_complete()
        return self._results

    def _require_complete(self) -> None:
        """Callers read a missing result as an empty tensor, and an unwritten range holds zeros."""
        expected = sum(prod(item[0].layout.shape) for item in self._items)
        if self._elements_merged != expected:
            raise TensorsmithError(
                f"only {self._elements_merged:,} of {expected:,} elements were processed. This is a bug in tensorsmith."
            )

    def _fail(self, number: int, error: BaseException) -> None:
        """Earlier tasks go on, since one of them may fail too. An interrupt stops them all."""
        is_interrupt = not isinstance(error, Exception)
        number = _BEFORE_ALL if is_interrupt else number
        with self._errors_lock:
            self._errors.setdefault(number, error)
            self._give_up_from = min(self._give_up_from, number)
        if is_interrupt:
            self._crew.interrupt()

    def _take(self) -> tuple[int, Task] | None:
        """Planning can fail, as it may open files."""
        with self._lock:
            number = self._next_to_plan
            self._next_to_plan += 1
            try:
                task = next(self._tasks, None) if number < self._give_up_from else None
            except BaseException as error:
                self._fail(number, error)
                return None
        return None if task is None else (number, task)

    def _drain(self, task: tuple[int, Task] | None) -> None:
        while task:
            number, (parts, holds_gil) = task
            # Planning is Python too, so the next task is taken before another thread gets the slot.
            with self._gil_slot if holds_gil else _NO_SLOT:
                try:
                    self._collect(number, self._perform(number, parts))
                except BaseException as error:
                    self._fail(number, error)
                task = self._take()
        holdings.release_all()

    def _perform(self, number: int, parts: list[Stretch | Batch]) -> _Outcome[Result]:
        outcome = _Outcome[Result]()
        for part in parts:
            if number >= self._give_up_from:
                break
            if isinstance(part, Batch):
                self._perform_batch(number, part, outcome)
            else:
                self._perform_stretch(number, part, outcome)
        return outcome

    def _perform_stretch(self, number: int, stretch: Stretch, outcome: _Outcome[Result]) -> None:
        item, first, end, step, is_wide = stretch
        if self._last_items.get(threading.get_ident()) != item:
            self._last_items[threading.get_ident()] = item
            holdings.release_all()
        # Only a stream, or an item that asks for order, has several wide chunks in one stretch.
        with spooling() if is_wide and end - first > step else _NO_SLOT:
            for start in range(first, end, step):
                with self._wide_slots if is_wide else _NO_SLOT:
                    if number >= self._give_up_from:
                        return
                    holdings.release_unused()
                    self._perform_chunk(item, start, min(end, start + step), outcome)

    def _perform_batch(self, number: int, batch: Batch, outcome: _Outcome[Result]) -> None:
        results = self._batch_work(batch.items) if self._batch_work and len(batch.items) > 1 else None
        if results is None:
            for item, size in zip(*batch, strict=True):
                if number >= self._give_up_from:
                    return
                self._perform_chunk(item, 0, size, outcome)
            return
        outcome.elements += sum(batch.sizes)
        if self._advance:
            self._advance(sum(self._items[item][0].nbytes for item in batch.items))
        if self._merge:
            outcome.results += zip(batch.items, results, strict=True)

    def _perform_chunk(self, item: int, start: int, stop: int, outcome: _Outcome[Result]) -> None:
        result = self._work(item, start, stop)
        outcome.elements += stop - start
        if self._advance:
            self._advance(self._items[item][0].dtype.nbytes(stop - start))
        if self._merge:
            outcome.results.append((item, result))

    def _collect(self, number: int, outcome: _Outcome[Result]) -> None:
        """Whoever finishes the task that is due merges it, and those that were waiting for it."""
        with self._lock:
            self._unmerged[number] = outcome
            while self._next_to_merge in self._unmerged:
                self._fold(self._unmerged.pop(self._next_to_merge))
                self._next_to_merge += 1

    def _fold(self, outcome: _Outcome[Result]) -> None:
        if self._merge:
            for item, result in outcome.results:
                earlier = self._results[item]
                self._results[item] = result if earlier is None else self._merge(earlier, result)
        self._elements_merged += outcome.elements
