"""Checking a source's checksums from the reads that happen anyway."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

from tensorsmith.base.layout import Layout
from tensorsmith.base.units import MIB
from tensorsmith.dtype import DTYPES
from tensorsmith.errors import FormatError, some_of
from tensorsmith.sources.stored import Stored, stored_under
from tensorsmith.sources.view import View
from tensorsmith.storage.checked import Checked, ChecksumError, checked_under
from tensorsmith.streaming.executor import Executor
from tensorsmith.streaming.reading import chunk_of

Users: TypeAlias = dict[Checked, list[str]]  # the names of the tensors that read each storage


def users_of(tensors: Iterable[tuple[str, View]]) -> Users:
    users: Users = {}
    for name, tensor in tensors:
        for stored in stored_under(tensor.source):
            if (checked := checked_under(stored.storage)) is not None and users.setdefault(checked, [name])[-1] != name:
                users[checked].append(name)
    return users


def shared_among(groups: Sequence[Iterable[tuple[str, View]]]) -> Users:
    """The storages that several groups read, as the shards of a model do when it was one flat buffer."""
    users, groups_of = dict[Checked, list[str]](), Counter[Checked]()
    for group in groups if len(groups) > 1 else ():
        for checked, names in users_of(group).items():
            users.setdefault(checked, []).extend(names)
            groups_of[checked] += 1
    return {checked: names for checked, names in users.items() if groups_of[checked] > 1}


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
    if checked.uncovered_bytes > max(checked.size // 2, 16 * MIB):
        content = View(Stored(checked, DTYPES["uint8"]), Layout.row_major((checked.size,)))

        def read(_: int, start: int, stop: int) -> None:
            with chunk_of(content, start, stop):
                pass

        checked.watch(stop_on_failure=False)
        Executor(threads).run([(content,)], read)
    checked.check()


@contextmanager
def checking_sums(users: Users, threads: int, *, even_unread: bool = False) -> Iterator[None]:
    """Raise if a storage that the block reads whole, or mostly, is damaged. An outer block keeps its own."""
    users = {checked: names for checked, names in users.items() if not checked.is_watched}
    with watching(users, stop_on_failure=True):
        try:
            yield
            for checked in users:
                if even_unread or checked.is_mostly_read:
                    check(checked, threads)
        except ChecksumError as error:
            if error.storage not in users:
                raise
            names = some_of(users[error.storage])
            raise FormatError(f"{error} That member holds {names}. If it was downloaded, fetch it again.") from None
