"""Paths that the operating system doesn't know: in a remote store, or inside an archive."""

from __future__ import annotations

from abc import ABC, abstractmethod
from pathlib import PurePosixPath
from typing import Self

from tensorsmith.errors import StorageError
from tensorsmith.storage.base import Storage


class VirtualPath(ABC):
    """The part of pathlib.Path that formats use. Equal paths compare equal."""

    key: str  # from the top, without a slash at either end

    @abstractmethod
    def at(self, key: str) -> Self: ...
    @abstractmethod
    def is_file(self) -> bool: ...
    @abstractmethod
    def is_dir(self) -> bool: ...
    @abstractmethod
    def iterdir(self) -> list[Self]: ...
    @abstractmethod
    def open(self) -> Storage: ...

    def denial(self) -> StorageError | None:
        """The refusal that makes it seem absent."""
        return None

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        return self.at(self.key.rpartition("/")[0])

    def joinpath(self, *parts: str) -> Self:
        return self.at("/".join(filter(None, (self.key, *parts))))

    def __truediv__(self, name: str) -> Self:
        return self.joinpath(name)
