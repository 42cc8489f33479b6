"""What a remote store must provide, and a place in one."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from tensorsmith.errors import StorageError
from tensorsmith.storage.base import File, Network
from tensorsmith.units import MIB


class Stat(NamedTuple):
    size: int
    version: str  # changes when the content does, as far as the store tells


class Store(ABC):
    """Keys have no slash at either end. Every failure is a StorageError whose text has no credentials."""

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

    def shown(self, key: str) -> str:
        from tensorsmith.storage.places import without_secrets

        return without_secrets(self.url(key))

    def failure(self, key: str, cause: str) -> StorageError:
        return StorageError(f"can't read {self.shown(key)}: {cause}")

    def changed(self, key: str) -> StorageError:
        return StorageError(f"{self.shown(key)} changed while it was being read. Try again when it is complete.")


@dataclass(frozen=True, repr=False)
class RemotePath:
    """The part of pathlib.Path that formats use."""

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

    def is_dir(self) -> bool:
        return self.store.stat(self.key) is None and bool(self.store.names(self.key))

    def exists(self) -> bool:
        return self.store.stat(self.key) is not None or self.is_dir()

    def iterdir(self) -> list[RemotePath]:
        return [self / name for name in self.store.names(self.key)]

    def open(self) -> File:
        from tensorsmith.storage.remote.file import RemoteFile

        if (stat := self.store.stat(self.key)) is None:
            raise self.store.failure(self.key, "there is no such file or folder")
        return RemoteFile(self.store, self.key, stat)
