"""Zarr arrays, as far as Orbax writes them: https://zarr-specs.readthedocs.io.

An array is a JSON description, `.zarray` in version 2 and `zarr.json` in version 3, and a grid of equal chunks, each of
which is a value in the store. In version 3 such a value is usually a *shard*: a finer grid of chunks, then an index.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from itertools import product
from math import prod
from operator import add, mod, mul, sub
from typing import Any, NamedTuple

from tensorsmith.base import limits
from tensorsmith.base.layout import Layout, Shape, as_shape
from tensorsmith.core.tensor import Tensor
from tensorsmith.dtype import DType, from_typestr, opaque
from tensorsmith.errors import some_of
from tensorsmith.formats.base import Input, read_json
from tensorsmith.formats.flax.trees import dtype_named, unreadable
from tensorsmith.formats.orbax.compressed import CODECS, Compressed, Owner
from tensorsmith.formats.orbax.stores import LostValueError, Store
from tensorsmith.sources.mosaic import Mosaic, Piece
from tensorsmith.sources.source import Absent, Broken, Source
from tensorsmith.sources.stored import ByteSwapped, Stored
from tensorsmith.sources.view import View
from tensorsmith.storage.base import InMemory, Storage
from tensorsmith.storage.crc32c import crc32c

_VERSION_2, _VERSION_3 = ".zarray", "zarr.json"
_INDEX_ENTRY = struct.Struct("<QQ")  # a chunk's offset in its shard, and its length
_NO_CHUNK = 2**64 - 1
_CRC_BYTES = 4


class Tally:
    """What a checkpoint's arrays have in common, and what they add up to."""

    def __init__(self, source: Input) -> None:
        self.path = str(source.path)
        self.owner = source.scope.attach(Owner())
        self.chunks = limits.Budget(limits.ENTRIES, source.path)
        self.filled: list[str] = []  # the arrays that lack chunks
        self.nbytes = self.stored_bytes = 0

    @property
    def notes(self) -> list[str]:
        note = "any chunks that were lost from {}: this release of Orbax saves no chunk of zeros, so they read as zeros"
        return [note.format(some_of(self.filled))] if self.filled else []


class _Array(NamedTuple):
    shape: Shape
    dtype: DType
    value_shape: Shape  # of what one value in the store covers
    chunk_shape: Shape
    key_start: tuple[str, ...]
    separator: str
    codecs: list[str]  # that follow the plain bytes
    is_big_endian: bool
    fills_with_zeros: bool
    index_bytes: int = 0  # at the end of a shard


def _version_2(record: dict[str, Any]) -> _Array:
    spelling, chunk = record["dtype"], as_shape(record["chunks"])
    dtype = from_typestr(spelling) if spelling[0] in "<>|" else dtype_named(spelling)
    codecs = [codec["id"] for codec in (*(record.get("filters") or ()), record["compressor"]) if codec]
    if record["order"] != "C":
        codecs.append("column-major order")
    separator, is_zero = record.get("dimension_separator", "."), _is_zero(record["fill_value"])
    return _Array(as_shape(record["shape"]), dtype, chunk, chunk, (), separator, codecs, spelling[0] == ">", is_zero)


def _version_3(record: dict[str, Any]) -> _Array:
    value_shape = chunk = as_shape(record["chunk_grid"]["configuration"]["chunk_shape"])
    codecs, index_bytes, unknown = record["codecs"], 0, []
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        sharding = codecs[0]["configuration"]
        codecs, chunk = sharding["codecs"], as_shape(sharding["chunk_shape"])
        has_crc = sharding["index_codecs"][-1]["name"] == "crc32c"
        index_bytes = _INDEX_ENTRY.size * prod(_grid(value_shape, chunk)) + _CRC_BYTES * has_crc
        if sharding.get("index_location", "end") != "end":
            unknown.append("an index before each shard")
    encoding = record["chunk_key_encoding"]
    key_start, separator = (("c",), "/") if encoding["name"] == "default" else ((), ".")
    return _Array(
        as_shape(record["shape"]),
        dtype_named(record["data_type"]),
        value_shape,
        chunk,
        key_start,
        encoding.get("configuration", {}).get("separator", separator),
        [codec["name"] for codec in codecs if codec["name"] != "bytes"] + unknown,
        any(codec.get("configuration", {}).get("endian") == "big" for codec in codecs),
        _is_zero(record["fill_value"]),
        index_bytes,
    )


def _is_zero(fill_value: object) -> bool:
    """Version 2 may have no fill value, and then tensorstore saves every chunk."""
    return fill_value in (0, [0, 0])


def _grid(shape: Shape, cell: Shape) -> Shape:
    return tuple(-(-length // step) for length, step in zip(shape, cell, strict=True))


def _cells(shape: Shape, cell: Shape) -> Iterator[tuple[Shape, Shape]]:
    """The index and the corner of each, in row-major order."""
    return ((index, tuple(map(mul, index, cell))) for index in product(*map(range, _grid(shape, cell))))


def arrays_in(store: Store) -> list[str]:
    ends = (f"/{_VERSION_2}", f"/{_VERSION_3}")
    return [key.rpartition("/")[0] for key in store.listing() if key.endswith(ends)]


def missing(problem: str) -> Tensor:
    return Tensor(Broken(opaque("unknown"), problem), Layout.row_major(()))


def read_array(store: Store, name: str, tally: Tally, *, is_complete: bool) -> Tensor | None:
    """None if the store has no such array. It `is_complete` if even the chunks that equal the fill value were saved."""
    try:
        if description := store.get(f"{name}/{_VERSION_2}"):
            array = _version_2(read_json(description))
        elif description := store.get(f"{name}/{_VERSION_3}"):
            array = _version_3(read_json(description))
        else:
            return None
    except LostValueError as error:
        return missing(str(error))
    if array.dtype.kind == "opaque":
        return unreadable(array.dtype, array.shape)
    layout = Layout.row_major(array.shape)
    if len(array.codecs) > 1 or not set(array.codecs) <= set(CODECS):
        problem = f"it is stored with {some_of(array.codecs)}, which tensorsmith doesn't decode"
        return Tensor(Absent(array.dtype, problem), layout)
    if is_complete:
        array = array._replace(fills_with_zeros=False)
    try:
        pieces = _pieces(store, name, array, tally)
    except LostValueError as error:
        return Tensor(Broken(array.dtype, str(error)), layout)
    tally.nbytes += len(pieces) * array.dtype.nbytes(prod(array.chunk_shape))
    if len(pieces) == 1 and pieces[0].tensor.layout == layout:
        return Tensor(pieces[0].tensor.source, layout)
    return Tensor(Mosaic(array.dtype, array.shape, pieces), layout)


def _pieces(store: Store, name: str, array: _Array, tally: Tally) -> list[Piece]:
    if 0 in array.shape:
        return []
    if any(map(mod, array.value_shape, array.chunk_shape)):
        raise ValueError(f"the chunks of {name!r} don't divide its shards")
    tally.chunks.spend(prod(_grid(array.shape, array.value_shape)) * prod(_grid(array.value_shape, array.chunk_shape)))
    pieces, whole, origin = [], Layout.row_major(array.chunk_shape), (0,) * len(array.shape)
    for key, corner, encoded in _chunks(store, name, array):
        extent = tuple(map(min, array.chunk_shape, map(sub, array.shape, corner)))
        if min(extent, default=1) <= 0:  # a shard may overhang the array
            continue
        if encoded:
            tally.stored_bytes += encoded.size
            layout = whole if extent == array.chunk_shape else whole.box(origin, extent)
            pieces.append(Piece(corner, View(_source(key, encoded, array, tally), layout)))
        elif array.fills_with_zeros:
            if tally.filled[-1:] != [name]:
                tally.filled.append(name)
            zero = Stored(InMemory(tally.path, bytes(array.dtype.block_bytes)), array.dtype)
            pieces.append(Piece(corner, View(zero, Layout(extent, origin))))
        else:
            raise LostValueError(f"its chunk {key!r} is missing. The save, or a copy of it, is incomplete")
    return pieces


def _chunks(store: Store, name: str, array: _Array) -> Iterator[tuple[str, Shape, Storage | None]]:
    """Each with the key of the value that holds it, and its corner."""
    inner_corners = [corner for _, corner in _cells(array.value_shape, array.chunk_shape)]
    for index, corner in _cells(array.shape, array.value_shape):
        key = f"{name}/{array.separator.join((*array.key_start, *map(str, index))) or '0'}"
        value = store.get(key)
        if value and array.index_bytes:
            chunks = _in_shard(key, value, array.index_bytes)
        else:
            chunks = [value] * len(inner_corners)
        for inner, chunk in zip(inner_corners, chunks, strict=True):
            yield key, tuple(map(add, corner, inner)), chunk


def _in_shard(key: str, shard: Storage, index_bytes: int) -> list[Storage | None]:
    count, end = index_bytes // _INDEX_ENTRY.size, shard.size - index_bytes
    if count == 1 and end > 0:  # as nearly always. Its index has nothing to tell, and may take a request to read
        return [shard.window(0, end)]
    damage = LostValueError(f"its shard {key!r} is truncated or damaged. If it was downloaded, fetch it again")
    if end < 0:
        raise damage
    index = shard.read(end, index_bytes)
    entries, crc = index[: count * _INDEX_ENTRY.size], index[count * _INDEX_ENTRY.size :]
    if crc and crc32c(entries) != int.from_bytes(crc, "little"):
        raise damage
    ranges = _INDEX_ENTRY.iter_unpack(entries)
    return [None if offset == _NO_CHUNK else shard.window(offset, length) for offset, length in ranges]


def _source(key: str, encoded: Storage, array: _Array, tally: Tally) -> Source:
    dtype, size = array.dtype, prod(array.chunk_shape)
    if array.codecs:
        source = Compressed(encoded, CODECS[array.codecs[0]], dtype, size, tally.owner)
        return ByteSwapped(source, dtype) if array.is_big_endian else source
    if encoded.size != dtype.nbytes(size):
        raise LostValueError(f"its chunk {key!r} should have {dtype.nbytes(size):,} bytes, but has {encoded.size:,}")
    return Stored(encoded, dtype, big_endian=array.is_big_endian)
