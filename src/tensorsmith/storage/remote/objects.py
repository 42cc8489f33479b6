"""An object store that fsspec has a file system for. That library finds credentials, and retries."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any, TypeVar

from tensorsmith.base.extras import require
from tensorsmith.base.passes import Advance, uncounted
from tensorsmith.base.units import MIB
from tensorsmith.errors import ArgumentError, StorageError, TensorsmithError, UnreachableError
from tensorsmith.storage.base import Network
from tensorsmith.storage.remote.store import DeniedError, Stat, Store

Result = TypeVar("Result")


def _stat_of(details: dict[str, Any]) -> Stat:
    return Stat(details["size"], str(details.get("ETag") or details.get("etag") or details.get("mtime")))


class _Connection:
    """It can't be used after a fork."""

    def __init__(self, scheme: str, options: dict[str, Any]) -> None:
        fsspec = require("fsspec", "remote", f"{scheme}://")
        try:
            self.files = fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True, **options)
        except (ValueError, ImportError, TypeError) as error:
            raise ArgumentError(f"can't open {scheme}:// URLs: {error}") from error
        self.opened: dict[str, Any] = {}


class ObjectStore(Store):
    network = Network(requests=12, chunk_bytes=2 * MIB)  # its client is larger, and copies each reply twice

    @classmethod
    def parse(cls, url: str) -> tuple[Store, str]:
        scheme, _, key = url.partition("://")
        return cls(scheme.lower()), key.strip("/")

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        self._stats: dict[str, Stat] = {}
        self._connect()

    def _connect(self, **options: Any) -> None:
        self._options = options
        self._connections = {os.getpid(): _Connection(self._scheme, options)}

    @property
    def _connection(self) -> _Connection:
        if os.getpid() not in self._connections:
            self._connections[os.getpid()] = _Connection(self._scheme, self._options)
        return self._connections[os.getpid()]

    def _attempt(self, call: Callable[[Any], Result]) -> Result:
        return call(self._connection.files)

    def _cause(self, error: Exception) -> str:
        return f"{type(error).__name__}: {str(error).partition('?')[0]}"  # a query may be a signature

    def request(self, action: str, key: str, call: Callable[[Any], Result]) -> Result:
        """`call` is given the file system. `action` and `key` word the error if it fails."""
        try:
            return self._attempt(call)
        except TensorsmithError:
            raise
        except Exception as error:
            if type(error).__name__ == "FileExpired":
                raise self.changed(key) from None
            kind = DeniedError if isinstance(error, PermissionError) else UnreachableError
            raise kind(f"can't {action} {self.shown(key)}: {self._cause(error)}") from None

    def url(self, key: str) -> str:
        return f"{self._scheme}://{key}"

    def _open(self, key: str) -> Any:
        """None unless it is a file. An open S3 file asks for the version that it first saw, so a change is an error."""

        def open_file(files: Any) -> Any:
            try:
                file = files.open(key, "rb", cache_type="none")
                return file if file.details["type"] == "file" else None
            except (FileNotFoundError, IsADirectoryError):
                return None

        is_bucket = "/" not in key
        if not is_bucket and key not in self._connection.opened and (file := self.request("read", key, open_file)):
            self._connection.opened[key] = file
        return self._connection.opened.get(key)

    def stat(self, key: str) -> Stat | None:
        try:
            if key not in self._stats and (file := self._open(key)):
                self._stats[key] = _stat_of(file.details)
        except DeniedError as denial:
            self._require_unlisted(key, denial)
        return self._stats.get(key)

    def _require_unlisted(self, key: str, denial: DeniedError) -> None:
        """Whoever may list only part of a bucket is denied a missing name too. A listing settles which it is."""
        folder, _, name = key.rpartition("/")
        try:
            is_there = name in self.files_in(folder)
        except DeniedError:
            raise denial from None
        if is_there:
            raise StorageError(str(denial))

    def _list(self, key: str) -> dict[str, dict[str, Any]]:
        def listed(files: Any) -> Any:
            try:
                return files.ls(key, detail=True)
            except FileNotFoundError:
                return []

        paths = {entry["name"].strip("/"): entry for entry in self.request("list", key, listed)}
        return {path.rpartition("/")[2]: entry for path, entry in paths.items() if path != key}

    def names(self, key: str) -> list[str]:
        return sorted(self._list(key))

    def files_in(self, key: str) -> dict[str, Stat]:
        """As they are now, whatever `stat` gave earlier."""
        return {name: _stat_of(entry) for name, entry in self._list(key).items() if entry["type"] == "file"}

    def fetch(self, key: str, offset: int, out: memoryview) -> None:
        file = self._open(key)  # anew after a fork
        if file is None or _stat_of(file.details) != self.stat(key):
            raise self.changed(key)
        # The one read that has no position.
        data = self.request("read", key, lambda _: file._fetch_range(offset, offset + len(out)))
        if len(data) != len(out):
            raise self.failure(key, f"the store sent {len(data):,} bytes where {len(out):,} were asked for")
        out[:] = data

    def copy(self, source: str, target: str, size: int, advance: Advance = uncounted) -> None:
        """Within the store. The target changes in one step."""
        self._forget(target)
        self._copy(source, target, size, advance)

    def _copy(self, source: str, target: str, size: int, advance: Advance) -> None:
        self.request("write", target, lambda files: files.cp_file(source, target))
        advance(size)

    def _forget(self, key: str) -> None:
        self._stats.pop(key, None)
        self._connection.opened.pop(key, None)

    def remove(self, key: str) -> None:
        self._forget(key)
        self.request("remove", key, lambda files: files.rm_file(key))  # rm() would take a key for a glob

    def remove_folder(self, key: str) -> None:
        for each in self.request("list", key, lambda files: files.find(key)):
            self.remove(each)
