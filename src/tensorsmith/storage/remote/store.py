"""What a remote store must provide."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import NamedTuple

from tensorsmith.base.text import without_secrets
from tensorsmith.base.units import MIB
from tensorsmith.errors import StorageError
from tensorsmith.storage.base import File, Network


class Stat(NamedTuple):
    size: int
    version: str  # changes when the content does, as far as the store tells


class DeniedError(StorageError):
    """A refusal, which many stores also give for a name that they don't have."""


class Store(ABC):
    """Keys have no slash at their end. Every failure is a StorageError whose text has no credentials."""

    network = Network(requests=22, chunk_bytes=3 * MIB)

    @classmethod
    @abstractmethod
    def parse(cls, url: str) -> tuple[Store, str]:
        """A new store, and the key in it."""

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
        return without_secrets(self.url(key))

    def failure(self, key: str, cause: str, kind: type[StorageError] = StorageError) -> StorageError:
        return kind(f"can't read {self.shown(key)}: {cause}")

    def absent(self, key: str) -> StorageError:
        return self.failure(key, "there is no such file or folder")

    def changed(self, key: str) -> StorageError:
        return StorageError(f"{self.shown(key)} changed while it was being read. Try again when it is complete.")
