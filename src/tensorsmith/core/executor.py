"""Cuts tensors into chunks and works through them on threads.

The cuts depend on the tensors alone, and partial results are merged in order, so the outcome is
the same for any number of threads. A run returns only if it has worked through every element.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from math import lcm
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeAlias, TypeVar

from tensorsmith.core.source import CHUNK_BYTES, WIDE_CHUNK_BYTES
from tensorsmith.core.stored import network_under
from tensorsmith.engines.scratch import keeping_large_buffers
from tensorsmith.errors import ArgumentError, TensorsmithError
from tensorsmith.storage import system
from tensorsmith.storage.spool import spooling
from tensorsmith.storage.waiting import Crew
from tensorsmith.units import KIB, MIB

if TYPE_CHECKING:
    from tensorsmith.core.tensor import Tensor
    from tensorsmith.storage.base import Storage

Result = TypeVar("Result")
# Called with the bytes done and the bytes in all, from any thread but never from two at once.
Progress: TypeAlias = Callable[[int, int], None]
# Tensors of one shape that are read in step.
Job: TypeAlias = Sequence["Tensor"]

_DEFAULT_THREADS = 8  # more than saturates a disk
_MOST_THREADS = 16  # each has a few MiB of buffers
_MOST_WIDE_CHUNKS = 2
_TASK_BYTES = 4 * MIB  # small tensors are batched up to this
_CHUNKS_IN_A_TASK = 8  # a thread reads these in a row, which keeps read-ahead working
_OVERHEAD_BYTES = 32 * KIB  # what a tensor costs beyond its data, when small ones are batched
_NO_SLOT = nullcontext()
_BEFORE_ALL = -1  # as the number of a task


class _Stretch(NamedTuple):
    """Neighbouring chunks of one job."""

    job: int
    start: int
    stop: int
    step: int
    is_wide: bool


class _Task(NamedTuple):
    stretches: list[_Stretch]
    # Whether it is mostly Python. Two such tasks at once are slower than one, as they pass the GIL to and fro.
    is_fiddly: bool


class _Outcome(NamedTuple, Generic[Result]):
    """Of one task."""

    elements: int
    results: list[tuple[int, Result]]  # each with its job


def _chunk_length(job: Job, budget: int) -> int:
    """Elements in a chunk: whole rows where they fit, and always whole blocks."""
    most = max(1, int(budget / sum(tensor.source.footprint for tensor in job)))
    if budget < WIDE_CHUNK_BYTES:  # so that two threads seldom fault in the same huge page, each zeroing one
        most = 1 << most.bit_length() - 1
    unit = 1
    for length in reversed(job[0].shape):
        if unit * length > most:
            break
        unit *= length
    unit = lcm(unit, *(tensor.dtype.block_size for tensor in job))
    return max(unit, most - most % unit)


def _tasks(jobs: Sequence[Job], in_order: bool, is_waiting: bool) -> Iterator[_Task]:
    stretches: list[_Stretch] = []
    task_bytes = 0

    def task() -> _Task:
        return _Task(stretches, not is_waiting and task_bytes < 2 * _OVERHEAD_BYTES * len(stretches))

    streams: set[Storage] = set()  # that the last stretch reads
    for number, job in enumerate(jobs):
        if not (size := job[0].size):
            continue
        earlier_streams, streams = streams, {stream for tensor in job if (stream := tensor.source.stream)}
        nbytes = int(size * sum([tensor.source.footprint for tensor in job]))
        step = length = size
        is_wide = False
        if nbytes > CHUNK_BYTES:
            budget = max(tensor.source.chunk_bytes(tensor.layout) for tensor in job)
            step, is_wide = _chunk_length(job, budget), budget >= WIDE_CHUNK_BYTES and nbytes > WIDE_CHUNK_BYTES // 8
            if not (in_order or streams):
                length = step * min(_CHUNKS_IN_A_TASK, max(1, WIDE_CHUNK_BYTES // budget))
        for start in range(0, size, length):
            # One thread reads a stream, from its start to its end. Another would have to decode it all again.
            if task_bytes >= _TASK_BYTES and streams.isdisjoint(earlier_streams):
                yield task()
                stretches, task_bytes = [], 0
            stop = min(size, start + length)
            stretches.append(_Stretch(number, start, stop, step, is_wide))
            task_bytes += nbytes * (stop - start) // size + _OVERHEAD_BYTES
    if stretches:
        yield task()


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
        jobs: Sequence[Job],
        work: Callable[[int, int, int], Result],
        merge: Callable[[Result, Result], Result] | None = None,
        *,
        in_order: bool = False,
    ) -> list[Result | None]:
        """Call `work(job number, start, stop)` for each chunk, given by its row-major positions.

        With `merge`, returns each job's results folded from first to last, and None for an empty job.
        With `in_order`, one job's chunks run one after another. Of several errors, the earliest is raised.
        """
        if self._progress:
            self._total = max(self._total, self._done + sum(job[0].nbytes for job in jobs))
        ends = (network_under(tensor.source) for job in (*jobs[:1], *jobs[-1:]) for tensor in job)
        requests = min((network.requests for network in ends if network), default=0)
        tasks = _tasks(jobs, in_order, is_waiting=bool(requests))
        run = _Run(jobs, tasks, work, merge, self.advance if self._progress else None)
        with keeping_large_buffers():  # threads beyond the cores help only while they wait for a network
            return run.finish(requests if requests and self._is_default else self.threads)

    def advance(self, nbytes: int) -> None:
        """Count bytes as done, here or elsewhere."""
        if self._progress:
            with self._lock:
                self._done += nbytes
                self._progress(self._done, self._total)


class _Run(Generic[Result]):
    def __init__(
        self,
        jobs: Sequence[Job],
        tasks: Iterator[_Task],
        work: Callable[[int, int, int], Result],
        merge: Callable[[Result, Result], Result] | None,
        advance: Callable[[int], None] | None,
    ) -> None:
        self._jobs, self._work, self._merge, self._advance = jobs, work, merge, advance
        self._tasks = tasks
        self._next_to_plan = 0
        self._crew = Crew()
        self._lock = threading.Lock()
        self._errors_lock = threading.Lock()  # apart, since planning may hold the other while it waits for a network
        self._wide_slots = threading.Semaphore(_MOST_WIDE_CHUNKS)
        self._fiddly_slot = threading.Lock()
        self._results: list[Result | None] = [None] * len(jobs)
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
                helper.join()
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
        expected = sum(job[0].size for job in self._jobs)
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

    def _take(self) -> tuple[int, _Task] | None:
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

    def _drain(self, task: tuple[int, _Task] | None) -> None:
        while task:
            number, (stretches, is_fiddly) = task
            try:
                with self._fiddly_slot if is_fiddly else _NO_SLOT:
                    outcome = self._perform(number, stretches)
                self._collect(number, outcome)
            except BaseException as error:
                self._fail(number, error)
            task = self._take()

    def _perform(self, number: int, stretches: list[_Stretch]) -> _Outcome[Result]:
        elements, results = 0, list[tuple[int, Result]]()
        for job, first, end, step, is_wide in stretches:
            # Only a stream, or a job that asks for order, has several wide chunks in one stretch.
            with spooling() if is_wide and end - first > step else _NO_SLOT:
                for start in range(first, end, step):
                    stop = min(end, start + step)
                    with self._wide_slots if is_wide else _NO_SLOT:
                        if number >= self._give_up_from:
                            return _Outcome(elements, results)
                        result = self._work(job, start, stop)
                    elements += stop - start
                    if self._advance:
                        self._advance(self._jobs[job][0].dtype.nbytes(stop - start))
                    if self._merge:
                        results.append((job, result))
        return _Outcome(elements, results)

    def _collect(self, number: int, outcome: _Outcome[Result]) -> None:
        """Whoever finishes the task that is due merges it, and those that were waiting for it."""
        with self._lock:
            self._unmerged[number] = outcome
            while self._next_to_merge in self._unmerged:
                self._fold(self._unmerged.pop(self._next_to_merge))
                self._next_to_merge += 1

    def _fold(self, outcome: _Outcome[Result]) -> None:
        if self._merge:
            for job, result in outcome.results:
                earlier = self._results[job]
                self._results[job] = result if earlier is None else self._merge(earlier, result)
        self._elements_merged += outcome.elements
