"""S3, or another object store that fsspec has a file system for. That library finds credentials, and retries."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorsmith.errors import ArgumentError, StorageError, TensorsmithError
from tensorsmith.extras import require
from tensorsmith.storage.base import Network
from tensorsmith.storage.remote.path import Stat, Store
from tensorsmith.units import MIB


class ObjectStore(Store):
    network = Network(requests=12, chunk_bytes=2 * MIB)  # its client is larger, and copies each reply twice

    def __init__(self, scheme: str) -> None:
        self._scheme = scheme
        fsspec = require("fsspec", "remote", f"{scheme}://")
        if scheme in ("s3", "s3a"):
            require("s3fs", "remote", "s3://")
        try:
            self.files = fsspec.filesystem(scheme, use_listings_cache=False, skip_instance_cache=True)
        except (ValueError, ImportError, TypeError) as error:
            raise ArgumentError(f"can't open {scheme}:// URLs: {error}") from error
        self._opened: dict[str, Any] = {}

    @contextmanager
    def explaining(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except TensorsmithError:
            raise
        except Exception as error:
            if type(error).__name__ == "FileExpired":
                raise self.changed(key) from None
            cause = f"{type(error).__name__}: {str(error).partition('?')[0]}"  # a query may be a signature
            raise StorageError(f"can't {action} {self.shown(key)}: {cause}") from None

    def url(self, key: str) -> str:
        return f"{self._scheme}://{key}"

    def _open(self, key: str) -> Any:
        """An open S3 file asks for the version that it first saw, so a change is an error."""
        if key not in self._opened:
            with self.explaining("read", key):
                try:
                    file = self.files.open(key, "rb", cache_type="none") if "/" in key else None
                    self._opened[key] = file if file and file.details["type"] == "file" else None
                except (FileNotFoundError, IsADirectoryError):
                    return None
        return self._opened[key]

    def stat(self, key: str) -> Stat | None:
        if (file := self._open(key)) is None:
            return None
        return Stat(file.size, str(file.details.get("ETag") or file.details.get("etag") or file.details.get("mtime")))

    def names(self, key: str) -> list[str]:
        with self.explaining("list", key):
            try:
                listed = [path.strip("/") for path in self.files.ls(key, detail=False)]
            except FileNotFoundError:
                return []
        return sorted(path.rpartition("/")[2] for path in listed if path != key)

    def fetch(self, key: str, offset: int, out: memoryview) -> None:
        with self.explaining("read", key):
            data = self._open(key)._fetch_range(offset, offset + len(out))  # the one read that has no position
        if len(data) != len(out):
            raise self.failure(key, f"the store sent {len(data):,} bytes where {len(out):,} were asked for")
        out[:] = data
