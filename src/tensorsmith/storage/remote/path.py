"""What a remote store must provide, and a place in one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from tensorsmith.errors import StorageError
from tensorsmith.storage.base import File, Network
from tensorsmith.units import MIB


class Stat(NamedTuple):
    size: int
    version: str  # changes when the content does, as far as the store tells


class DeniedError(StorageError):
    """A refusal, which many stores also give for a name that they don't have."""


class Store(ABC):
    """Keys have no slash at their end. Every failure is a StorageError whose text has no credentials."""

    network = Network(requests=22, chunk_bytes=3 * MIB)

    @abstractmethod
    def url(self, key: str) -> str:
        """Enough to open the key again, so it may hold credentials."""

    @abstractmethod
    def stat(self, key: str) -> Stat | None:
        """None unless it is a file."""

    @abstractmethod
    def names(self, key: str) -> list[str]:
        """Empty unless it is a folder."""

    @abstractmethod
    def fetch(self, key: str, offset: int, out: memoryview) -> None:
        """Fill `out` from the version that `stat` gave."""

    def local_copy(self, key: str) -> File | None:
        """Of a file that `stat` has found."""
        return None

    def shown(self, key: str) -> str:
        from tensorsmith.storage.places import without_secrets

        return without_secrets(self.url(key))

    def failure(self, key: str, cause: str, kind: type[StorageError] = StorageError) -> StorageError:
        return kind(f"can't read {self.shown(key)}: {cause}")

    def absent(self, key: str) -> StorageError:
        return self.failure(key, "there is no such file or folder")

    def changed(self, key: str) -> StorageError:
        return StorageError(f"{self.shown(key)} changed while it was being read. Try again when it is complete.")


@dataclass(frozen=True, repr=False)
class RemotePath:
    """The part of pathlib.Path that formats use. What is denied doesn't exist, until opening it tells why."""

    store: Store
    key: str

    def __str__(self) -> str:
        return self.store.shown(self.key)

    __repr__ = __str__

    def __reduce__(self) -> tuple[Any, ...]:
        from tensorsmith.storage.remote import parse_url

        return parse_url, (self.store.url(self.key),)

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> RemotePath:
        return RemotePath(self.store, self.key.rpartition("/")[0])

    def joinpath(self, *parts: str) -> RemotePath:
        return RemotePath(self.store, "/".join(filter(None, (self.key, *parts))))

    def __truediv__(self, name: str) -> RemotePath:
        return self.joinpath(name)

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

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def denial(self) -> DeniedError | None:
        try:
            self.store.stat(self.key)
        except DeniedError as error:
            return error
        return None

    def iterdir(self) -> list[RemotePath]:
        return [self / name for name in self.store.names(self.key)]

    def open(self) -> File:
        from tensorsmith.storage.remote.file import RemoteFile

        if (stat := self.store.stat(self.key)) is None:
            raise self.store.absent(self.key)
        return self.store.local_copy(self.key) or RemoteFile(self.store, self.key, stat)
