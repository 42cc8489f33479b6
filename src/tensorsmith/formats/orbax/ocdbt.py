"""tensorstore's OCDBT, a key-value store as a B+tree: https://google.github.io/tensorstore/kvstore/ocdbt/

`manifest.ocdbt` locates the root of each version, and a leaf has each value, or its range in a data file. The manifest
and each node have a magic number, a length, a version, a kind of compression, a body and a CRC-32C. A body stores its
entries by column, mostly as varints, and a key or a path as what it adds to the start of the one before.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.units import MIB
from tensorsmith.errors import FormatError, UnknownFormatError
from tensorsmith.formats.orbax.compressed import CODECS
from tensorsmith.formats.orbax.folders import MANIFEST_MAGIC
from tensorsmith.storage.base import InMemory, Storage
from tensorsmith.storage.compression import Cursor
from tensorsmith.storage.crc32c import crc32c

_NODE_MAGIC = b"\x0c\xdb\x20\xde"
_HEADER = struct.Struct("<4sQBB")
_CRC_BYTES = 4
_UUID_BYTES = 16
_ZSTD_LEVEL_BYTES = 4
_PLAIN, _ZSTD = 0, 1


class DataFile(NamedTuple):
    path: str  # from the manifest's folder
    base: str  # the start of `path`, which the paths in a node there continue


class Range(NamedTuple):
    file: DataFile
    offset: int
    length: int


class _Body:
    """The content of the manifest or of a node, read from front to back."""

    def __init__(self, node: Storage, magic: bytes, steps: limits.Budget, header_bytes: limits.Budget) -> None:
        self._path, self._steps, self._header_bytes = node.path, steps, header_bytes
        self._data, self._position = self._unpacked(node, magic), 0

    def damaged(self, cause: str) -> FormatError:
        return FormatError(f"{self._path}: its OCDBT index is damaged: {cause}. If it was downloaded, fetch it again.")

    def _unpacked(self, node: Storage, magic: bytes) -> bytes | bytearray:
        found, length, version, compression = _HEADER.unpack(node.read(0, _HEADER.size))
        if (found, length) != (magic, node.size):
            raise self.damaged("a node has the wrong signature or length")
        self._header_bytes.spend(length)
        data = node.read(0, length)
        if crc32c(data[:-_CRC_BYTES]) != int.from_bytes(data[-_CRC_BYTES:], "little"):
            raise self.damaged("a node fails its CRC checksum")
        if version or compression not in (_PLAIN, _ZSTD):
            raise UnknownFormatError(f"{self._path}: this is a later version of OCDBT than tensorsmith reads")
        body = data[_HEADER.size : -_CRC_BYTES]
        if compression == _PLAIN:
            return body
        cursor, decoded = Cursor(InMemory(self._path, body), CODECS["zstd"]), bytearray()
        while piece := cursor.read(MIB):
            self._header_bytes.spend(len(piece))
            decoded += piece
        return decoded

    def take(self, size: int) -> bytes:
        self._position += size
        if self._position > len(self._data):
            raise self.damaged("a node ends early")
        return bytes(self._data[self._position - size : self._position])

    def number(self) -> int:
        value = 0
        for shift in range(0, 64, 7):
            byte = self._data[self._position]
            self._position += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise self.damaged("a number doesn't end")

    def column(self, count: int) -> list[int]:
        self._steps.spend(count)
        return [self.number() for _ in range(count)]

    def name_lengths(self, count: int) -> list[tuple[int, int]]:
        """How many bytes each name shares with the one before, and how many it adds."""
        shared = [0, *self.column(count - 1)] if count else []
        return list(zip(shared, self.column(count), strict=True))

    def names(self, lengths: list[tuple[int, int]]) -> list[bytes]:
        names, name = [], b""
        for shared, added in lengths:
            name = name[:shared] + self.take(added)
            self._header_bytes.spend(len(name))
            names.append(name)
        return names

    def files(self, base: str) -> list[DataFile]:
        lengths = self.name_lengths(self.number())
        base_lengths = self.column(len(lengths))
        self._header_bytes.spend(2 * len(base) * len(lengths))
        paths = zip(self.names(lengths), base_lengths, strict=True)
        return [DataFile(base + path.decode(), base + path[:length].decode()) for path, length in paths]

    def ranges(self, files: list[DataFile], count: int) -> list[Range]:
        columns = zip(self.column(count), self.column(count), self.column(count), strict=True)
        return [Range(files[number], offset, length) for number, offset, length in columns]


class Index:
    def __init__(self, manifest: Storage, locate: Callable[[Range], Storage]) -> None:
        self._manifest, self._locate = manifest, locate
        self._steps = limits.Budget(limits.STEPS, manifest.path)
        self._header_bytes = limits.Budget(limits.HEADER_BYTES, manifest.path)
        self._entries = limits.Budget(limits.ENTRIES, manifest.path)

    def items(self) -> Iterator[tuple[str, bytes | Range]]:
        """Those of the latest version."""
        body = _Body(self._manifest, MANIFEST_MAGIC, self._steps, self._header_bytes)
        body.take(_UUID_BYTES)
        is_numbered, _most_inline_bytes, _most_node_bytes = body.column(3)
        if is_numbered:
            raise UnknownFormatError(f"{self._manifest.path}: tensorsmith doesn't read OCDBT's numbered manifests")
        body.take(1)  # the arity of the tree of older versions
        if body.number() == _ZSTD:
            body.take(_ZSTD_LEVEL_BYTES)
        files, count = body.files(""), body.number()
        body.column(count)  # the versions' numbers, which rise
        body.take(count)  # their heights
        root = body.ranges(files, count)[-1]
        if root.file.path:  # or it has no keys
            yield from self._under(root, b"", 0)

    def _under(self, node: Range, prefix: bytes, depth: int) -> Iterator[tuple[str, bytes | Range]]:
        """`prefix` starts all the keys there, and isn't stored with them."""
        limits.NESTING.check(depth, self._manifest.path)
        body = _Body(self._locate(node), _NODE_MAGIC, self._steps, self._header_bytes)
        (height,) = body.take(1)
        files, count = body.files(node.file.base), body.number()
        self._entries.spend(count)
        self._header_bytes.spend(count * len(prefix))
        lengths = body.name_lengths(count)
        if not height:
            keys = [(prefix + key).decode(errors="replace") for key in body.names(lengths)]
            yield from zip(keys, _values(body, files, count), strict=True)
            return
        common_lengths = body.column(count)
        for key, common, child in zip(body.names(lengths), common_lengths, body.ranges(files, count), strict=True):
            yield from self._under(child, prefix + key[:common], depth + 1)


def _values(leaf: _Body, files: list[DataFile], count: int) -> Iterator[bytes | Range]:
    lengths, are_indirect = leaf.column(count), leaf.column(count)
    indirect = count - are_indirect.count(0)
    places = zip(leaf.column(indirect), leaf.column(indirect), strict=True)
    for length, is_indirect in zip(lengths, are_indirect, strict=True):
        if is_indirect:
            number, offset = next(places)
            yield Range(files[number], offset, length)
        else:
            yield leaf.take(length)
