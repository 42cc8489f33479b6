"""Checking a source's checksums from the reads that happen anyway."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from tensorsmith.base.layout import Layout
from tensorsmith.base.units import MIB
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import FormatError, some_of
from tensorsmith.sources.stored import Stored, stored_under
from tensorsmith.sources.view import View
from tensorsmith.storage.checked import Checked, ChecksumError, checked_under
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.reading import chunk_of

_READ_ON_THREADS = 16 * MIB  # fewer bytes than this are checked by one thread


class Users(Mapping[Checked, list[str]]):
    """The names of the tensors that read each storage. Most storages have one, which is kept without a list."""

    def __init__(self) -> None:
        self._first: dict[Checked, str] = {}
        self._others: dict[Checked, list[str]] = {}

    def add(self, checked: Checked, name: str) -> None:
        """A name that is added twice in a row counts once."""
        if checked not in self._first:
            self._first[checked] = name
        elif checked not in self._others:
            if name != self._first[checked]:
                self._others[checked] = [name]
        elif name != self._others[checked][-1]:
            self._others[checked].append(name)

    def __getitem__(self, checked: Checked) -> list[str]:
        return [self._first[checked], *self._others.get(checked, ())]

    def __contains__(self, checked: object) -> bool:
        return checked in self._first

    def __iter__(self) -> Iterator[Checked]:
        return iter(self._first)

    def __len__(self) -> int:
        return len(self._first)


def users_of(tensors: Iterable[tuple[str, View]]) -> Users:
    users = Users()
    for name, tensor in tensors:
        for stored in stored_under(tensor.source):
            if (checked := checked_under(stored.storage)) is not None:
                users.add(checked, name)
    return users


def shared_among(groups: Sequence[Iterable[tuple[str, View]]]) -> Mapping[Checked, list[str]]:
    """The storages that several groups read, as the shards of a model do when it was one flat buffer."""
    if len(groups) < 2:
        return {}
    users = Users()
    shared: set[Checked] = set()
    for group in groups:
        for checked, names in users_of(group).items():
            if checked in users:
                shared.add(checked)
            for name in names:
                users.add(checked, name)
    return {checked: users[checked] for checked in users if checked in shared}


@contextmanager
def watching(storages: Collection[Checked], *, stop_on_failure: bool) -> Iterator[None]:
    """Tally these storages' checksums while they are read."""
    for checked in storages:
        checked.watch(stop_on_failure=stop_on_failure)
    try:
        yield
    finally:
        for checked in storages:
            checked.unwatch()


def check(checked: Checked, threads: int) -> None:
    """A transposed tensor is read in scraps, which tally nothing. Its storage is then read again, on all threads."""
    if checked.size > _READ_ON_THREADS and checked.uncovered_bytes > max(checked.size // 2, _READ_ON_THREADS):
        content = View(Stored(checked, DTYPES["uint8"]), Layout.row_major((checked.size,)))

        def read(_: int, start: int, stop: int) -> None:
            with chunk_of(content, start, stop):
                pass

        checked.watch(stop_on_failure=False)
        Executor(threads).run([(content,)], read)
    checked.check()


@contextmanager
def checking_sums(users: Mapping[Checked, list[str]], threads: int, *, even_unread: bool = False) -> Iterator[None]:
    """Raise if a storage that the block reads whole, or mostly, is damaged. An outer block keeps its own."""
    storages = [checked for checked in users if not checked.is_watched]
    with watching(storages, stop_on_failure=True):
        try:
            yield
            for checked in storages:
                if even_unread or checked.is_mostly_read:
                    check(checked, threads)
        except ChecksumError as error:
            if error.storage not in storages:
                raise
            names = some_of(users[error.storage])
            raise FormatError(f"{error} It holds {names}. If it was downloaded, fetch it again.") from None
