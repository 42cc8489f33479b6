"""Cutting large tensors into chunks, batching small ones, and grouping both into tasks.

The cuts depend on the tensors alone.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from math import lcm, prod
from typing import NamedTuple, TypeAlias

from tensorsmith.base.units import KIB, MIB
from tensorsmith.sources.source import CHUNK_BYTES, WIDE_CHUNK_BYTES
from tensorsmith.sources.stored import stored_under
from tensorsmith.sources.view import View
from tensorsmith.storage.base import Storage

# An item of work: tensors of one shape that are read in step.
Operands: TypeAlias = Sequence[View]

_TASK_BYTES = 4 * MIB  # a task is filled up to this
_CHUNKS_IN_A_TASK = 8  # a thread reads these in a row, which keeps read-ahead working
_OVERHEAD_BYTES = 32 * KIB  # what a tensor costs beyond its data, when a task is filled
_SMALL_BYTES = 32 * KIB  # of buffers for an item. Beyond this, a batch's copying costs more than its calls save
_BATCH_BYTES = 512 * KIB  # of buffers. Reading and writing one take about as much again, each
_ITEMS_IN_A_BATCH = 256


class Singly(Sequence[Operands]):
    """Tensors as items of one operand each, without keeping a tuple for every one."""

    def __init__(self, tensors: Sequence[View]) -> None:
        self._tensors = tensors

    def __len__(self) -> int:
        return len(self._tensors)

    def __getitem__(self, number: int) -> Operands:  # type: ignore[override]  # nothing slices it
        return (self._tensors[number],)

    def __iter__(self) -> Iterator[Operands]:
        return zip(self._tensors)


class Stretch(NamedTuple):
    """Neighbouring chunks of one item."""

    item: int
    start: int
    stop: int
    step: int
    is_wide: bool


class Batch(NamedTuple):
    """Neighbouring small items, whose tensors are contiguous and have a `batch_key`. Each is one chunk."""

    items: list[int]
    sizes: list[int]  # in elements


class Task(NamedTuple):
    parts: list[Stretch | Batch]
    # Whether it is mostly Python. Two such tasks at once are slower than one, as they pass the GIL to and fro.
    holds_gil: bool


class _Planned(NamedTuple):
    part: Stretch | Batch
    tensors: int
    nbytes: int  # of buffers, over all its chunks
    streams: frozenset[Storage] = frozenset()  # that it reads


def _chunk_length(item: Operands, budget: int) -> int:
    """Elements in a chunk: whole rows where they fit, and always whole blocks."""
    most = max(1, int(budget / sum(tensor.source.footprint for tensor in item)))
    if budget < WIDE_CHUNK_BYTES:  # so that two threads seldom fault in the same huge page, each zeroing one
        most = 1 << (most.bit_length() - 1)
    unit = 1
    for length in reversed(item[0].shape):
        if unit * length > most:
            break
        unit *= length
    unit = lcm(unit, *(tensor.dtype.block_size for tensor in item), *(tensor.source.granule for tensor in item))
    return max(unit, most - most % unit)


def _stretches(number: int, item: Operands, nbytes: int, in_order: bool) -> Iterator[_Planned]:
    streams = frozenset([stream for tensor in item if (stream := tensor.source.sequential)])
    step = length = size = item[0].size
    is_wide = False
    if nbytes > CHUNK_BYTES:
        budget = max(tensor.source.chunk_bytes(tensor.layout) for tensor in item)
        step = _chunk_length(item, budget)
        chunk_bytes = nbytes * min(step, size) // size  # a granule may make this far more than the budget
        asks_for_wide = budget >= WIDE_CHUNK_BYTES and nbytes > WIDE_CHUNK_BYTES // 8
        is_wide = asks_for_wide or chunk_bytes > 4 * CHUNK_BYTES + budget
        if not (in_order or streams):
            length = step * min(_CHUNKS_IN_A_TASK, max(1, WIDE_CHUNK_BYTES // budget))
    for start in range(0, size, length):
        stop = min(size, start + length)
        yield _Planned(Stretch(number, start, stop, step, is_wide), 1, nbytes * (stop - start) // size, streams)


def _in_stream_order(items: Sequence[Operands]) -> Iterable[tuple[int, Operands]]:
    """Numbered. What reads a stream goes by its place there, and after the rest, since going back costs decoding."""
    if not items or not any(tensor.source.sequential for tensor in (*items[0], *items[-1])):
        return enumerate(items)
    streams: dict[Storage | None, int] = {None: 0}

    def place(numbered: tuple[int, Operands]) -> tuple[int, int, int]:
        for tensor in numbered[1]:
            for stored in stored_under(tensor.source):
                if stream := stored.sequential:
                    return (
                        streams.setdefault(stream, len(streams)),
                        stored.storage.stream_position,
                        tensor.layout.offset,
                    )
        return 0, 0, 0

    return sorted(enumerate(items), key=place)


def _parts(items: Iterable[tuple[int, Operands]], in_order: bool) -> Iterator[_Planned]:
    batch, batch_bytes, earlier = Batch([], []), 0, -1
    for number, item in items:
        if number != earlier + 1 and batch.items:  # a batch is of neighbours, whose writes may be joined
            yield _Planned(batch, len(batch.items), batch_bytes)
            batch, batch_bytes = Batch([], []), 0
        earlier = number
        size = prod(item[0].layout.shape)
        if not size:
            continue
        footprint = 0.0
        for tensor in item:
            footprint += tensor.source.footprint
        nbytes = int(size * footprint)
        joins_batch = nbytes <= _SMALL_BYTES and _can_be_batched(item)
        if joins_batch:
            batch.items.append(number)
            batch.sizes.append(size)
            batch_bytes += nbytes
            if batch_bytes < _BATCH_BYTES and len(batch.items) < _ITEMS_IN_A_BATCH:
                continue
        if batch.items:
            yield _Planned(batch, len(batch.items), batch_bytes)
            batch, batch_bytes = Batch([], []), 0
        if not joins_batch:
            yield from _stretches(number, item, nbytes, in_order)
    if batch.items:
        yield _Planned(batch, len(batch.items), batch_bytes)


def _can_be_batched(item: Operands) -> bool:
    for tensor in item:  # noqa: SIM110  (a generator would double the cost)
        if tensor.source.batch_key is None or not tensor.layout.is_contiguous:
            return False
    return True


def tasks_of(items: Sequence[Operands], in_order: bool, is_waiting: bool, *, may_reorder: bool) -> Iterator[Task]:
    parts: list[Stretch | Batch] = []
    data_bytes = overhead_bytes = 0
    earlier_streams: frozenset[Storage] = frozenset()

    def task() -> Task:
        return Task(parts, holds_gil=not is_waiting and data_bytes < overhead_bytes)

    numbered = _in_stream_order(items) if may_reorder else enumerate(items)
    for part, tensors, nbytes, streams in _parts(numbered, in_order):
        # One thread reads a stream, from its start to its end. Another would have to decode it all again.
        if data_bytes + overhead_bytes >= _TASK_BYTES and streams.isdisjoint(earlier_streams):
            yield task()
            parts, data_bytes, overhead_bytes = [], 0, 0
        parts.append(part)
        data_bytes += nbytes
        overhead_bytes += tensors * _OVERHEAD_BYTES
        earlier_streams = streams
    if parts:
        yield task()
