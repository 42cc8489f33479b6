"""Carrying out the plan of one file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import pairwise
from operator import itemgetter
from typing import TypeAlias, cast

from zlib_ng import zlib_ng

from tensorsmith.base.layout import Layout
from tensorsmith.base.units import KIB
from tensorsmith.core.tensor import Tensor
from tensorsmith.formats.base import FilePlan
from tensorsmith.publishing.base import Draft, WriteAt
from tensorsmith.sources.computed import Computation, Computed
from tensorsmith.streaming.batches import contents_of
from tensorsmith.streaming.checksums import checking_sums, shared_among, users_of
from tensorsmith.streaming.chunking import Singly
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.reading import chunk_of

Errors: TypeAlias = dict[str, float]  # of quantised tensors, by name
_Sum: TypeAlias = tuple[int, int]  # the CRC-32 of some bytes, and how many they are
_GAP_BYTES = 2 * KIB  # writing fewer zeros than this is cheaper than another call


def _named(file: FilePlan) -> Iterator[tuple[str, Tensor]]:
    return ((str(tensor.name), tensor) for _, tensor in file.payloads)


def checking_across_files(
    files: Iterable[FilePlan], threads: int, *, is_read_here: bool
) -> AbstractContextManager[None]:
    """For the storages that no one file reads enough of. What another run or machine read must be read again."""
    return checking_sums(shared_among(list(map(_named, files))), threads, even_unread=not is_read_here)


def write_file(draft: Draft, name: str, file: FilePlan, executor: Executor) -> Errors:
    """The file joins the draft only if the checksums of what was read are right."""
    with draft.create(name, file.size) as write_at, checking_sums(users_of(_named(file)), executor.threads):
        if draft.is_sequential:
            _fill_in_order(file, write_at, executor)
        else:
            fill(file, write_at, executor)
    errors = ((tensor.name, tensor.source.relative_error) for _, tensor in file.payloads)
    return {str(name): error for name, error in errors if error is not None}


def fill(file: FilePlan, write_at: WriteAt, executor: Executor) -> None:
    """Carry out a plan, through a function that writes at any offset from any thread."""
    crcs = _write_payloads(file.payloads, write_at, executor, with_crcs=file.seal is not None)
    for offset, data in file.literals:  # after the payloads, which may put zeros in the gaps between them
        write_at(offset, data)
    for offset, data in file.seal(crcs) if file.seal else ():
        write_at(offset, data)


def _fill_in_order(file: FilePlan, write_at: WriteAt, executor: Executor) -> None:
    """For a plan whose literals all come before its payloads."""
    for offset, data in file.literals:
        write_at(offset, data)
    _write_payloads(sorted(file.payloads, key=itemgetter(0)), write_at, executor, on_one_thread=True)


def _write_payloads(
    payloads: Sequence[tuple[int, Tensor]],
    write_at: WriteAt,
    executor: Executor,
    *,
    with_crcs: bool = False,
    on_one_thread: bool = False,
) -> list[int]:
    """Gives the CRC-32 of each payload if asked to, and otherwise nothing."""
    tensors = [tensor for _, tensor in payloads]
    # An output that comes with another is written as that one is computed, so that their operands are read once.
    joint = {} if with_crcs or on_one_thread else _joint_outputs(tensors)
    for _, *others in joint.values():
        for number in others:
            executor.advance(tensors[number].nbytes)
            tensors[number] = tensors[number][:0]
    # Unless the offsets rise, a gap between two payloads of a batch may belong to another.
    is_rising = all(earlier <= later for earlier, later in pairwise(map(itemgetter(0), payloads)))
    longest_gap = _GAP_BYTES if is_rising else 0

    def write_chunk(number: int, start: int, stop: int) -> _Sum:
        offset, tensor = payloads[number]
        if number in joint:
            with ExitStack() as stack:
                outputs = cast(Computed, tensor.source).read_all_outputs(start, stop, stack)
                for each, (at, data) in zip(joint[number], outputs, strict=True):
                    write_at(payloads[each][0] + at, data)
            return 0, 0
        with chunk_of(tensor, start, stop) as chunk:
            write_at(offset + tensor.dtype.nbytes(start), chunk)
            return zlib_ng.crc32(chunk) if with_crcs else 0, len(chunk)

    def write_batch(numbers: list[int]) -> list[_Sum] | None:
        with contents_of([tensors[number] for number in numbers]) as contents:
            if contents is None:
                return None
            offsets = [payloads[number][0] for number in numbers]
            for offset, data in _coalesced(offsets, contents, longest_gap):
                write_at(offset, data)
            return [(zlib_ng.crc32(content), len(content)) for content in contents] if with_crcs else []

    merge = _combined_sum if with_crcs else None
    sums = executor.run(Singly(tensors), write_chunk, merge, on_one_thread=on_one_thread, batch_work=write_batch)
    return [found[0] if found else 0 for found in sums] if with_crcs else []


def _joint_outputs(tensors: Sequence[Tensor]) -> dict[int, list[int]]:
    """The numbers of the tensors that are all the outputs of one computation, in its order, by the first of them."""
    started: dict[Computation, list[int]] = {}
    joint = {}
    for number, tensor in enumerate(tensors):
        source = tensor.source
        if type(source) is Computed and tensor.layout == Layout.row_major(source.shape):
            numbers = started.setdefault(source.computation, [])
            if source.number == len(numbers):
                numbers.append(number)
            if len(numbers) == len(source.computation.geometry.outputs) > 1:
                joint[numbers[0]] = started.pop(source.computation)
    return joint


def _combined_sum(first: _Sum, second: _Sum) -> _Sum:
    return zlib_ng.crc32_combine(first[0], *second), first[1] + second[1]


def _coalesced(offsets: list[int], contents: list[memoryview], longest_gap: int) -> Iterator[tuple[int, bytes]]:
    """The same writes as fewer, by rising offset. Short gaps are bridged with zeros."""
    start = end = min(offsets)
    parts: list[bytes | memoryview] = []
    for offset, content in sorted(zip(offsets, contents, strict=True), key=itemgetter(0)):
        if offset > end + longest_gap:
            yield start, b"".join(parts)
            start, parts = offset, []
        elif offset > end:
            parts.append(bytes(offset - end))
        parts.append(content)
        end = offset + len(content)
    yield start, b"".join(parts)
