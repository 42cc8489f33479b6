"""Checks that go with a write: the source's checksums on the way, and the output afterwards."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

from tensorsmith.core.executor import Executor
from tensorsmith.core.reading import chunk_of
from tensorsmith.core.stored import stored_under
from tensorsmith.core.tensor import Tensor
from tensorsmith.engines import kernels
from tensorsmith.errors import FormatError, StorageError, some_of
from tensorsmith.formats.base import bytes_of
from tensorsmith.storage.checked import Checked, ChecksumError
from tensorsmith.units import MIB


@contextmanager
def watching(tensors: Mapping[str, Tensor], *, stop_on_failure: bool) -> Iterator[dict[Checked, list[str]]]:
    """Tally the checksums under these tensors while they are read. Gives each with the names that use it."""
    users: dict[Checked, list[str]] = {}
    for name, tensor in tensors.items():
        for stored in stored_under(tensor.source):
            if (checked := stored.storage.checked) is not None and users.setdefault(checked, [name])[-1] != name:
                users[checked].append(name)
    for checked in users:
        checked.watch(stop_on_failure=stop_on_failure)
    try:
        yield users
    finally:
        for checked in users:
            checked.unwatch()


def check(checked: Checked, threads: int) -> None:
    """A transposed tensor is read in scraps, which tally nothing. Its storage is then read again, on all threads."""
    if checked.uncovered_bytes > max(checked.size // 2, 16 * MIB):
        content = bytes_of(checked)

        def read(_: int, start: int, stop: int) -> None:
            with chunk_of(content, start, stop):
                pass

        checked.watch(stop_on_failure=False)
        Executor(threads).run([(content,)], read)
    checked.check()


@contextmanager
def checking_sums(tensors: Mapping[str, Tensor], threads: int) -> Iterator[None]:
    """Raise if a storage that the block reads whole, or mostly, is damaged."""
    with watching(tensors, stop_on_failure=True) as users:
        try:
            yield
            for checked in users:
                if checked.is_mostly_read:
                    check(checked, threads)
        except ChecksumError as error:
            names = some_of(users.get(error.storage, []))
            raise FormatError(f"{error} That member holds {names}. If it was downloaded, fetch it again.") from None


def require_same_bytes(pairs: Iterable[tuple[Tensor, Tensor | None]], where: object, executor: Executor) -> None:
    """Each pair is a tensor that was to be written, and what was found in its place."""

    def refuse(tensor: Tensor) -> StorageError:
        return StorageError(f"{where}: {tensor.name!r} didn't read back as it was written, so nothing was published")

    jobs = []
    for planned, found in pairs:
        if found is None or (found.dtype, found.size) != (planned.dtype, planned.size):
            raise refuse(planned)
        jobs.append((planned, found))

    def compare(number: int, start: int, stop: int) -> None:
        planned, found = jobs[number]
        with chunk_of(planned, start, stop) as expected, chunk_of(found, start, stop) as actual:
            if not kernels.same_bytes(expected, actual):
                raise refuse(planned)

    executor.run(jobs, compare)
