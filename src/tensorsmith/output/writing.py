"""Carrying out the plan of one file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

from zlib_ng import zlib_ng

from tensorsmith.core.tensor import Tensor
from tensorsmith.formats.base import FilePlan
from tensorsmith.publishing.base import Draft, WriteAt
from tensorsmith.streaming.checksums import checking_sums, shared_among, users_of
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.reading import chunk_of


def _named(file: FilePlan) -> Iterator[tuple[str, Tensor]]:
    return ((str(tensor.name), tensor) for _, tensor in file.payloads)


def checking_across_files(
    files: Iterable[FilePlan], threads: int, *, is_read_here: bool
) -> AbstractContextManager[None]:
    """For the storages that no one file reads enough of. What another run or machine read must be read again."""
    return checking_sums(shared_among(list(map(_named, files))), threads, even_unread=not is_read_here)


def write_file(draft: Draft, name: str, file: FilePlan, executor: Executor) -> None:
    """The file joins the draft only if the checksums of what was read are right."""
    with draft.create(name, file.size) as write_at, checking_sums(users_of(_named(file)), executor.threads):
        (_fill_in_order if draft.is_sequential else fill)(file, write_at, executor)


def fill(file: FilePlan, write_at: WriteAt, executor: Executor) -> None:
    """Carry out a plan, through a function that writes at any offset from any thread."""

    def write(number: int, start: int, stop: int) -> tuple[int, int]:
        offset, tensor = file.payloads[number]
        with chunk_of(tensor, start, stop) as chunk:
            write_at(offset + tensor.dtype.nbytes(start), chunk)
            return zlib_ng.crc32(chunk) if file.seal else 0, len(chunk)

    def join(first: tuple[int, int], second: tuple[int, int]) -> tuple[int, int]:
        return zlib_ng.crc32_combine(first[0], *second), first[1] + second[1]

    sums = executor.run([(tensor,) for _, tensor in file.payloads], write, join if file.seal else None)
    for offset, data in (*file.literals, *(file.seal([each[0] if each else 0 for each in sums]) if file.seal else ())):
        write_at(offset, data)


def _fill_in_order(file: FilePlan, write_at: WriteAt, executor: Executor) -> None:
    """For a plan whose literals all come before its payloads."""
    for offset, data in file.literals:
        write_at(offset, data)
    for offset, tensor in sorted(file.payloads, key=lambda payload: (payload[0], payload[1].size)):
        fill(FilePlan(file.size, [], [(offset, tensor)]), write_at, Executor(threads=1))
        executor.advance(tensor.nbytes)
