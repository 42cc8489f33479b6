"""The tensor bundle, which is every checkpoint since TensorFlow 0.12: PREFIX.index and PREFIX.data-N-of-M.

The index is a table. Under the empty key is a header, and under each name an entry that places raw bytes in a data
file. A partitioned variable's entry lists slices instead, and each of those has an entry under a key that starts
with a zero byte. An entry also has a CRC-32C of its data.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout
from tensorsmith.base.units import KIB, counted
from tensorsmith.core.checkpoint import Checkpoint
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType
from tensorsmith.errors import UnknownFormatError
from tensorsmith.formats.base import Input, bytes_of
from tensorsmith.formats.protobuf import decoded, varint_in
from tensorsmith.formats.protobuf_values import of_unknown_type, of_wrong_size
from tensorsmith.formats.sharded.cover import assembled, broken
from tensorsmith.formats.tensorflow import messages
from tensorsmith.formats.tensorflow.table import Table, unmasked
from tensorsmith.formats.unknown import failed_download
from tensorsmith.sources.mosaic import Piece
from tensorsmith.sources.stored import Stored
from tensorsmith.storage import crc32c
from tensorsmith.storage.base import Storage
from tensorsmith.storage.checked import Checked, Crc

_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
_SHARD_COUNT, _ENDIANNESS, _VERSIONS = 1, 2, 3  # the fields of BundleHeaderProto
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = 1, 2, 3, 4, 5, 6, 7  # and of BundleEntryProto
_OLDEST_READER, _VERSION = 2, 1  # a field of VersionDef, and the version that we are
_CRC_OF_ENTRY = Crc(crc32c.crc32c, crc32c.combine, "entry")
_LONGEST_TEXT = 64 * KIB  # of a string that becomes metadata


class _Entry(NamedTuple):
    shard: int
    offset: int
    size: int
    masked_crc: int
    dtype: DType
    layout: Layout
    slices: Collection[bytes]


def _ordered_signed(number: int) -> bytes:
    """TensorFlow's OrderedCode: two's complement in n bytes, whose first n bits are flipped."""
    length = max(number, ~number).bit_length() // 7 + 1
    complement = number % (1 << 8 * length)
    first_bits = ((1 << length) - 1) << 7 * length
    return (complement ^ first_bits).to_bytes(length, "big")


def _slice_key(name: bytes, extents: messages.Extents) -> bytes:
    """Of the bytes that OrderedCode escapes, a UTF-8 name can have only zero."""
    rank = bytes([1, len(extents)]) if extents else b"\0"
    numbers = b"".join(_ordered_signed(number) for extent in extents for number in extent)
    return b"\0" + name.replace(b"\0", b"\0\xff") + b"\0\1" + rank + numbers


def _short_names(keys: Collection[bytes]) -> list[str]:
    """TensorFlow 2 ends each variable's name in the same way. That goes, unless two names would then be one."""
    names = [key.decode(errors="backslashreplace") for key in keys]
    short = [name.removesuffix(_VALUE_SUFFIX) for name in names]
    return short if len(set(short)) == len(names) else names


def _as_text(storage: Storage) -> str | None:
    """A lone string is its length, four bytes of checksum, and its bytes."""
    if not 0 < storage.size <= _LONGEST_TEXT:
        return None
    data = storage.read(0, storage.size)
    try:
        return data[varint_in(data, 0)[1] + 4 :].decode()
    except UnicodeError:
        return None


class _DataFiles:
    """Each is opened when an entry first refers to it."""

    def __init__(self, index: Input, count: int) -> None:
        self._index, self._count = index, count
        self._files: dict[int, Input] = {}
        self._storages: dict[int, Storage | None] = {}

    def _storage(self, shard: int) -> Storage | None:
        if shard not in self._storages:
            prefix = self._index.path.name.removesuffix(".index")
            file = self._files[shard] = self._index.child(f"{prefix}.data-{shard:05}-of-{self._count:05}")
            self._storages[shard] = file.storage if file.exists else None
        return self._storages[shard]

    def bytes_for(self, entry: _Entry) -> Storage | str:
        """Or else what is wrong."""
        storage, end = self._storage(entry.shard), entry.offset + entry.size
        if storage is not None and end <= storage.size:
            return storage.window(entry.offset, entry.size)
        file = self._files[entry.shard]
        if storage is None:
            return f"its data file {file.path.name!r} is missing. Put that file beside the index"
        if cause := failed_download(file):
            return f"its data is in {file.path.name!r}, and {cause.rstrip('.')}"
        return (
            f"its data file {file.path.name!r} is truncated: it has only {storage.size:,} bytes. "
            f"If it was downloaded, fetch it again"
        )

    @property
    def opened(self) -> Iterable[Input]:
        return (file for shard, file in sorted(self._files.items()) if self._storages[shard] is not None)


class _Bundle:
    def __init__(self, index: Input, table: Table) -> None:
        self._index, self._steps = index, table.steps
        self._layouts: dict[bytes, Layout] = {}
        self.entries: dict[bytes, _Entry] = {}
        self.slices: dict[bytes, _Entry] = {}  # that no variable has claimed yet
        records, count = table.records(check=True), limits.Budget(limits.ENTRIES, index.path)
        _, wire, header = next(records)
        self._read_header(wire.content(header))
        for key, wire, value in records:
            count.spend()
            entries = self.slices if key.startswith(b"\0") else self.entries
            entries[key] = self._entry(wire.content(value))

    def _read_header(self, message: bytes) -> None:
        numbers, contents = decoded(message, self._steps)
        versions = decoded(b"".join(contents.get(_VERSIONS, ())), self._steps)[0]
        if (needed := versions.get(_OLDEST_READER, 0)) > _VERSION:
            raise UnknownFormatError(
                f"{self._index.path}: this TensorFlow checkpoint is of version {needed}, "
                f"and tensorsmith reads only version {_VERSION}"
            )
        self.files = _DataFiles(self._index, numbers.get(_SHARD_COUNT, 0))
        self._is_big_endian = numbers.get(_ENDIANNESS) == 1

    def _entry(self, message: bytes) -> _Entry:
        numbers, contents = decoded(message, self._steps)
        shape = b"".join(contents.get(_SHAPE, ()))
        if shape not in self._layouts:
            self._layouts[shape] = Layout.row_major(messages.shape_of(shape, self._steps))
        place = numbers.get(_SHARD, 0), numbers.get(_OFFSET, 0), numbers.get(_SIZE, 0)
        dtype = messages.dtype_of(numbers.get(_DTYPE, 0))
        return _Entry(*place, numbers.get(_CRC, 0), dtype, self._layouts[shape], contents.get(_SLICES, ()))

    def claim_slices(self, key: bytes, entry: _Entry) -> list[tuple[messages.Extents, _Entry]]:
        """Those that the index has."""
        found = []
        for message in entry.slices:
            extents = messages.extents_of(message, self._steps)
            self._steps.spend(16 + len(key) // 64)
            if piece := self.slices.pop(_slice_key(key, extents), None):
                found.append((extents, piece))
        return found

    def tensor(self, key: bytes, entry: _Entry) -> Tensor:
        dtype, shape = entry.dtype, entry.layout.shape
        slices = self.claim_slices(key, entry)
        if dtype.kind == "opaque":
            return of_unknown_type(dtype, entry.layout)
        if not entry.slices:
            return self._stored(key, entry)
        pieces = [Piece(messages.box_of(extents, shape)[0], self._stored(key, piece)) for extents, piece in slices]
        return assembled(dtype, shape, pieces, "a slice is missing")

    def _stored(self, key: bytes, entry: _Entry) -> Tensor:
        if entry.size != entry.dtype.nbytes(entry.layout.size):
            return of_wrong_size(entry.dtype, entry.layout, entry.size)
        data = self.files.bytes_for(entry)
        if isinstance(data, str):
            return broken(entry.dtype, entry.layout.shape, data)
        checked = Checked(data, key.decode(errors="replace"), unmasked(entry.masked_crc), _CRC_OF_ENTRY)
        return Tensor(Stored(checked, entry.dtype, big_endian=self._is_big_endian), entry.layout)


class _Others:
    """The entries that aren't numbers. A lone text is metadata, and the rest are left out."""

    def __init__(self, bundle: _Bundle, index: Input) -> None:
        self._bundle, self._text_bytes = bundle, limits.Budget(limits.HEADER_BYTES, index.path)
        self.metadata: dict[str, str] = {}
        self.broken: list[tuple[str, Tensor]] = []
        self._names: list[str] = []
        self._data: dict[str, Tensor] = {}
        self._has_object_graph = False

    def add(self, key: bytes, name: str, entry: _Entry) -> None:
        pieces = [piece for _, piece in self._bundle.claim_slices(key, entry)] if entry.slices else [entry]
        found = list(map(self._bundle.files.bytes_for, pieces))
        storages = [each for each in found if not isinstance(each, str)]
        if name == _OBJECT_GRAPH:  # which the tensors can do without, even if its file is missing
            self._has_object_graph = True
        elif problems := [each for each in found if isinstance(each, str)]:
            self.broken.append((name, broken(entry.dtype, entry.layout.shape, problems[0])))
        elif (text := self._text(entry, storages)) is not None:
            self.metadata[name] = text
        else:
            self._names.append(name)
            for number, storage in enumerate(storages):
                self._data[f"{name} #{number}" if number else name] = bytes_of(storage)

    def _text(self, entry: _Entry, storages: list[Storage]) -> str | None:
        if entry.dtype != "string" or entry.layout.shape or len(storages) != 1:
            return None
        self._text_bytes.spend(min(storages[0].size, _LONGEST_TEXT))
        return _as_text(storages[0])

    def notes(self) -> list[str]:
        graph = ["TensorFlow's graph of the saved objects, which has no weights"] if self._has_object_graph else []
        return graph + messages.without_numbers(self._names, self._data)


def read(index: Input, table: Table) -> Checkpoint:
    """The tensors are in the order of their data, so that a stream is read once."""
    bundle = _Bundle(index, table)
    tensors, others = [], _Others(bundle, index)
    keys = sorted(bundle.entries, key=lambda key: bundle.entries[key][:2])
    for key, name in zip(keys, _short_names(keys), strict=True):
        entry = bundle.entries.pop(key)
        if messages.has_no_numbers(entry.dtype):
            others.add(key, name, entry)
        else:
            tensors.append((name, bundle.tensor(key, entry)))
    notes = others.notes()
    if bundle.slices:
        notes.append(f"{counted(len(bundle.slices), 'slice')} of no variable")
    shards = tuple(file.path for file in bundle.files.opened)
    return index.checkpoint(
        tensors + others.broken,
        others.metadata,
        messages.FORMAT,
        shards=shards,
        metadata_in_tree=True,
        notes=tuple(notes),
    )
