"""Cutting tensors into chunks, and grouping those into tasks. The cuts depend on the tensors alone."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import lcm
from typing import NamedTuple, TypeAlias

from tensorsmith.base.units import KIB, MIB
from tensorsmith.sources.source import CHUNK_BYTES, WIDE_CHUNK_BYTES
from tensorsmith.sources.view import View
from tensorsmith.storage.base import Storage

# An item of work: tensors of one shape that are read in step.
Operands: TypeAlias = Sequence[View]

_TASK_BYTES = 4 * MIB  # small tensors are batched up to this
_CHUNKS_IN_A_TASK = 8  # a thread reads these in a row, which keeps read-ahead working
_OVERHEAD_BYTES = 32 * KIB  # what a tensor costs beyond its data, when small ones are batched


class Stretch(NamedTuple):
    """Neighbouring chunks of one item."""

    item: int
    start: int
    stop: int
    step: int
    is_wide: bool


class Task(NamedTuple):
    stretches: list[Stretch]
    # Whether it is mostly Python. Two such tasks at once are slower than one, as they pass the GIL to and fro.
    holds_gil: bool


def _chunk_length(item: Operands, budget: int) -> int:
    """Elements in a chunk: whole rows where they fit, and always whole blocks."""
    most = max(1, int(budget / sum(tensor.source.footprint for tensor in item)))
    if budget < WIDE_CHUNK_BYTES:  # so that two threads seldom fault in the same huge page, each zeroing one
        most = 1 << most.bit_length() - 1
    unit = 1
    for length in reversed(item[0].shape):
        if unit * length > most:
            break
        unit *= length
    unit = lcm(unit, *(tensor.dtype.block_size for tensor in item))
    return max(unit, most - most % unit)


def tasks_of(items: Sequence[Operands], in_order: bool, is_waiting: bool) -> Iterator[Task]:
    stretches: list[Stretch] = []
    task_bytes = 0

    def task() -> Task:
        return Task(stretches, not is_waiting and task_bytes < 2 * _OVERHEAD_BYTES * len(stretches))

    streams: set[Storage] = set()  # that the last stretch reads
    for number, item in enumerate(items):
        if not (size := item[0].size):
            continue
        earlier_streams, streams = streams, {stream for tensor in item if (stream := tensor.source.sequential)}
        nbytes = int(size * sum([tensor.source.footprint for tensor in item]))
        step = length = size
        is_wide = False
        if nbytes > CHUNK_BYTES:
            budget = max(tensor.source.chunk_bytes(tensor.layout) for tensor in item)
            step, is_wide = _chunk_length(item, budget), budget >= WIDE_CHUNK_BYTES and nbytes > WIDE_CHUNK_BYTES // 8
            if not (in_order or streams):
                length = step * min(_CHUNKS_IN_A_TASK, max(1, WIDE_CHUNK_BYTES // budget))
        for start in range(0, size, length):
            # One thread reads a stream, from its start to its end. Another would have to decode it all again.
            if task_bytes >= _TASK_BYTES and streams.isdisjoint(earlier_streams):
                yield task()
                stretches, task_bytes = [], 0
            stop = min(size, start + length)
            stretches.append(Stretch(number, start, stop, step, is_wide))
            task_bytes += nbytes * (stop - start) // size + _OVERHEAD_BYTES
    if stretches:
        yield task()
