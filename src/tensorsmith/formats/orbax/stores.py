"""The key-value store that holds a tree's arrays: a file for each key, or an OCDBT database.

OCDBT is a B+tree. `manifest.ocdbt` locates its root, and a leaf has each value or its range in a data file:
https://google.github.io/tensorstore/kvstore/ocdbt/. tensorstore decodes the nodes, from copies that we hand it in
memory. So it opens nothing that a file names, and the values, which may have gigabytes, are read in place.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

from tensorsmith.base import extras, limits
from tensorsmith.base.units import MIB
from tensorsmith.errors import FormatError, UnknownFormatError
from tensorsmith.formats.base import Input
from tensorsmith.formats.orbax.compressed import CODECS
from tensorsmith.formats.orbax.folders import MANIFEST
from tensorsmith.storage.base import InMemory, Storage
from tensorsmith.storage.compression import Cursor

# A node has a magic number, its length and a version, then a byte for its compression, its body, and a CRC-32C.
_COMPRESSION_AT, _BODY_AT, _CRC_BYTES = 13, 14, 4
_ZSTD = b"\x01"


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


class _Range(NamedTuple):
    base: str  # the start of `file`, which the paths in a node there continue
    file: str
    offset: int
    length: int

    @classmethod
    def of(cls, location: str, outer_base: str) -> _Range:
        _, base, rest, offset, length = location.split(":")
        base = outer_base + unquote(base)
        return cls(base, base + unquote(rest), int(offset), int(length))


class _Database:
    def __init__(self, source: Input) -> None:
        self._source = source
        self._manifest = source.child(MANIFEST).storage
        self._tensorstore = extras.require("tensorstore", "orbax", f"{source.path}: reading Orbax's OCDBT")
        self._entries = limits.Budget(limits.ENTRIES, source.path)
        self._bytes = limits.Budget(limits.HEADER_BYTES, source.path)
        self._files: dict[str, Storage] = {}
        self._values: dict[str, bytes | _Range] = {}
        manifest = self._decoded(self._manifest, None)
        if "versions" not in manifest:
            raise UnknownFormatError(f"{self._manifest.path}: tensorsmith doesn't read OCDBT's numbered manifests")
        if location := manifest["versions"][-1]["root"].get("location"):
            self._add(_Range.of(location, ""), b"", 0)

    def _decoded(self, node: Storage, reference: str | None) -> Any:
        """The manifest, or the node that `reference` finds in a store whose one file has the manifest's name."""
        self._bytes.spend(node.size)
        data = node.read(0, node.size)
        if data[_COMPRESSION_AT:_BODY_AT] == _ZSTD:  # tensorstore would unpack it whatever its size
            cursor = Cursor(InMemory(node.path, data[_BODY_AT:-_CRC_BYTES]), CODECS["zstd"])
            while piece := cursor.read(MIB):
                self._bytes.spend(len(piece))
        memory = self._tensorstore.KvStore.open({"driver": "memory"}).result()
        memory[MANIFEST] = data
        try:
            return self._tensorstore.ocdbt.dump(memory, reference).result()
        except ValueError as error:
            cause = str(error).partition(" [")[0].rpartition('": ')[2]
            raise FormatError(
                f"{node.path}: its OCDBT index can't be decoded ({cause:.200}). If it was downloaded, fetch it again."
            ) from error

    def _add(self, where: _Range, prefix: bytes, depth: int) -> None:
        """The values under a node, all of whose keys start with `prefix`."""
        limits.NESTING.check(depth, self._manifest.path)
        node = self._decoded(self._window(where), f"btreenode::{MANIFEST}:0:{where.length}")
        self._entries.spend(len(node["entries"]))
        for entry in node["entries"]:
            if node["height"]:
                child = _Range.of(entry["location"], where.base)
                self._add(child, prefix + entry["subtree_common_prefix"], depth + 1)
                continue
            key = (prefix + entry["key"]).decode(errors="replace")
            self._bytes.spend(len(key))
            is_inline = "inline_value" in entry
            self._values[key] = entry["inline_value"] if is_inline else _Range.of(entry["indirect_value"], where.base)

    def _window(self, where: _Range) -> Storage:
        if where.file not in self._files:
            file = self._source.child(where.file)
            if not file.exists:
                raise LostValueError(f"{file.path} is missing. If the folder was copied or downloaded, do that again")
            self._files[where.file] = file.storage
        storage = self._files[where.file]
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
