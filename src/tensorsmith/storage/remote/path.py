"""A place in a remote store."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, final

from tensorsmith.storage.base import File
from tensorsmith.storage.remote.file import RemoteFile
from tensorsmith.storage.remote.store import DeniedError, Store
from tensorsmith.storage.virtual import VirtualPath


@final
@dataclass(frozen=True, repr=False)
class RemotePath(VirtualPath):
    """What is denied doesn't exist, until opening it tells why."""

    store: Store
    key: str

    @staticmethod
    def parse(kind: type[Store], url: str) -> RemotePath:
        """Each call has a store of its own, so that one job never sees what another one cached."""
        return RemotePath(*kind.parse(url))

    def again(self) -> RemotePath:
        """The same place in a new store, which has seen nothing yet."""
        return RemotePath.parse(type(self.store), self.store.url(self.key))

    def __str__(self) -> str:
        return self.store.shown(self.key)

    __repr__ = __str__

    def __reduce__(self) -> tuple[Any, ...]:
        return RemotePath.parse, (type(self.store), self.store.url(self.key))

    def at(self, key: str) -> RemotePath:
        return RemotePath(self.store, key)

    def is_file(self) -> bool:
        with suppress(DeniedError):
            return self.store.stat(self.key) is not None
        return False

    def is_dir(self) -> bool:
        """A listing that is refused to someone who may ask about files is an error: it would hide the files."""
        try:
            is_file = self.store.stat(self.key) is not None
        except DeniedError:
            with suppress(DeniedError):
                return bool(self.store.names(self.key))
            return False
        return not is_file and bool(self.store.names(self.key))

    def denial(self) -> DeniedError | None:
        try:
            self.store.stat(self.key)
        except DeniedError as error:
            return error
        return None

    def iterdir(self) -> list[RemotePath]:
        return [self / name for name in self.store.names(self.key)]

    def open(self) -> File:
        if (stat := self.store.stat(self.key)) is None:
            raise self.store.absent(self.key)
        return self.store.local_copy(self.key) or RemoteFile(self.store, self.key, stat)
