"""The key-value store that holds a tree's arrays: a file for each key, or an OCDBT database."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from tensorsmith.errors import FormatError
from tensorsmith.formats.base import Input
from tensorsmith.formats.orbax.folders import MANIFEST
from tensorsmith.formats.orbax.ocdbt import Index, Range
from tensorsmith.storage.base import InMemory, Storage


class LostValueError(FormatError):
    """The store knows the key, but the folder doesn't have its bytes."""


class Store(Protocol):
    def get(self, key: str) -> Storage | None: ...

    def listing(self) -> Iterable[str]:
        """The keys, if they are known without searching."""


def open_store(source: Input) -> Store:
    return _Database(source) if source.child(MANIFEST).exists else _Files(source)


class _Files(NamedTuple):
    source: Input

    def get(self, key: str) -> Storage | None:
        file = self.source.child(key)
        return file.storage if file.exists else None

    def listing(self) -> Iterable[str]:
        return ()


class _Database:
    def __init__(self, source: Input) -> None:
        self._source = source
        self._manifest = source.child(MANIFEST).storage
        self._files: dict[str, Storage] = {}
        self._values = dict(Index(self._manifest, self._window).items())

    def _window(self, where: Range) -> Storage:
        path = where.file.path
        if path not in self._files:
            file = self._source.child(path)
            if not file.exists:
                raise LostValueError(f"{file.path} is missing. If the folder was copied or downloaded, do that again")
            self._files[path] = file.storage
        storage = self._files[path]
        if where.offset + where.length > storage.size:
            raise LostValueError(f"{storage.path} is truncated. If the folder was copied or downloaded, do that again")
        return storage.window(where.offset, where.length)

    def get(self, key: str) -> Storage | None:
        value = self._values.get(key)
        if value is None:
            return None
        return InMemory(self._manifest.path, value) if isinstance(value, bytes) else self._window(value)

    def listing(self) -> Iterable[str]:
        return self._values
