"""Reading a chunked dataset by tiles. A tile is a box of whole chunks, which is decoded in one go.

Reading by rows returns to each chunk many times, and to all of them if they are columns. A tile is
therefore held until all of it has been read, so each is decoded once whatever the order of reading.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from math import prod
from operator import add, sub
from typing import Any, TypeAlias

from tensorsmith.base.layout import Layout, Shape, boxes_of_range
from tensorsmith.base.units import MIB
from tensorsmith.dtype import DType
from tensorsmith.engines import kernels
from tensorsmith.engines.scratch import Scratch
from tensorsmith.formats.hdf5.library import File, h5py
from tensorsmith.sources.stored import Stored
from tensorsmith.storage import tile_cache
from tensorsmith.storage.base import Storage

# Fills a buffer with the box that has this corner and extent, through h5py.
Decode: TypeAlias = Callable[[Shape, Shape, memoryview], None]

_TILE_BYTES = 2 * MIB
_LARGEST_CHUNK = 4 * MIB  # that HDF5 decodes for us where we have a choice. It takes several times that much memory
_STREAMED = ((h5py.h5z.FILTER_DEFLATE,), (h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_DEFLATE))


def _tile_shape(shape: Shape, chunk: Shape, most: int) -> Shape:
    """As many chunks as fit in `most` elements, taken along the last axes first."""
    tile = list(map(min, chunk, shape))
    for axis in reversed(range(len(shape))):
        tile[axis] = min(shape[axis], tile[axis] * max(1, most // prod(tile)))
        if tile[axis] < shape[axis]:
            break
    return tuple(tile)


def _slab(chunk: Shape, most: int) -> Shape:
    """A contiguous part of a chunk, of at most `most` elements."""
    return tuple(min(length, max(1, most // prod(chunk[axis + 1 :]))) for axis, length in enumerate(chunk))


def _inflated(encoded: Storage, size: int) -> Iterator[bytes]:
    """A zlib stream of `size` bytes, piece by piece, with its checksum checked."""
    decoder = zlib.decompressobj()
    for start in range(0, encoded.size, MIB):
        data = encoded.read(start, min(MIB, encoded.size - start))
        while not decoder.eof:
            try:
                piece = decoder.decompress(data, MIB)
            except zlib.error as error:
                raise ValueError(f"a chunk can't be inflated ({error})") from error
            if not piece:
                break
            size -= len(piece)
            if size < 0:
                raise ValueError("a chunk is longer than its shape")
            yield piece
            data = decoder.unconsumed_tail
    if size or not decoder.eof:
        raise ValueError("a chunk is shorter than its shape")


class _Unshuffled(Storage):
    """HDF5's shuffle filter stores the first bytes of all the elements, then the second bytes, and so on."""

    def __init__(self, planes: Storage, width: int) -> None:
        super().__init__(planes.path, planes.size)
        self._planes, self._width = planes, width

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        width, count = self._width, len(out) // self._width
        starts = [plane * (self.size // width) + offset // width for plane in range(width) for offset in offsets]
        with Scratch(len(out)) as planes:
            self._planes.read_runs(starts, [size // width for size in sizes] * width, planes)
            kernels.copy(planes, Layout.column_major((count, width)), out, Layout.row_major((count, width)), 1)


class Tiles:
    def __init__(
        self, file: File, path: bytes, dtype: DType, shape: Shape, creation: Any, *, is_converted: bool
    ) -> None:
        """`creation` is the dataset's property list. It `is_converted` if only HDF5 can make sense of its bits."""
        self._file, self._path, self._shape, self._width = file, path, shape, dtype.block_bytes
        self._chunk: Shape = creation.get_chunk()
        filters = tuple(creation.get_filter(number)[0] for number in range(creation.get_nfilters()))
        self._is_shuffled = h5py.h5z.FILTER_SHUFFLE in filters
        has_checksum = filters[-1:] == (h5py.h5z.FILTER_FLETCHER32,)
        self._can_stream = filters[: len(filters) - has_checksum] in _STREAMED and not is_converted
        self._dtype = dtype
        # HDF5 needs to cache only the chunk that it is working on.
        self.cache_bytes = prod(self._chunk) * self._width
        self._is_large = self.cache_bytes > _LARGEST_CHUNK
        unit, most = self._chunk, _TILE_BYTES // self._width
        if self._is_large and not filters:  # any part of it can be read alone
            unit, self.cache_bytes, self._is_large = _slab(unit, most), 0, False
        self._tile = _tile_shape(shape, unit, most)

    @property
    def are_tall(self) -> bool:
        """Whether reading by rows has more tiles in use than memory holds."""
        axis = next((axis for axis, length in enumerate(self._tile) if length > 1), 0)
        is_cut_across = self._tile[axis + 1 :] != self._shape[axis + 1 :]
        row_of_tiles = self._tile[axis] * prod(self._shape[axis + 1 :])
        return is_cut_across and row_of_tiles * self._width > tile_cache.MEMORY_BYTES

    def read_box(self, corner: Shape, extent: Shape, out: memoryview, decode: Decode) -> None:
        cache, whole = tile_cache.shared(), Layout.row_major(extent)
        axes = zip(corner, extent, self._tile, strict=True)
        starts = [range(start - start % step, start + length, step) for start, length, step in axes]
        for origin in product(*starts):
            lengths = tuple(min(step, end - at) for at, step, end in zip(origin, self._tile, self._shape, strict=True))
            low = list(map(max, corner, origin))
            high = list(map(min, map(add, corner, extent), map(add, origin, lengths)))
            shared = tuple(map(sub, high, low))  # the extent of what the box and the tile both have
            target = whole.box(list(map(sub, low, corner)), shared)
            if shared == lengths and target.is_contiguous and not self._is_large:
                decode(origin, lengths, out[target.offset * self._width :][: target.size * self._width])
                continue
            key = tile_cache.Key(self._file.token, self._path, origin)
            with cache.lock:
                tile = cache.get(key) or self._load(cache, key, lengths, decode)
                held_layout = Layout.row_major(self._chunk if self._is_large else lengths)
                view = held_layout.box(list(map(sub, low, origin)), shared)
                self._copy(tile, view, out, target)
                tile.unread -= view.size * self._width
                if tile.unread <= 0:
                    cache.release(key)

    def _copy(self, tile: tile_cache.Tile, view: Layout, out: memoryview, target: Layout) -> None:
        if isinstance(tile.content, memoryview):
            kernels.copy(tile.content, view, out, target, self._width)
            return
        source = Stored(_Unshuffled(tile.content, self._width) if tile.is_shuffled else tile.content, self._dtype)
        with Scratch(view.size * self._width) as part:
            source.gather(view, part)
            kernels.copy(part, Layout.row_major(view.shape), out, target, self._width)

    def _load(
        self, cache: tile_cache.TileCache, key: tile_cache.Key, lengths: Shape, decode: Decode
    ) -> tile_cache.Tile:
        nbytes = prod(lengths) * self._width
        if not self._is_large:
            content = cache.buffer(nbytes)
            decode(key.corner, lengths, content)
            return cache.add(key, content)
        # A large tile is one chunk, laid out as in the file: padded where it overhangs the dataset.
        size = prod(self._chunk) * self._width
        if encoded := self._deflated(key.corner):
            return cache.add_large(key, _inflated(encoded, size), size, nbytes, is_shuffled=self._is_shuffled)
        return cache.add_large(key, self._slabs(key.corner, lengths, decode), size, nbytes, is_shuffled=False)

    def _deflated(self, origin: Shape) -> Storage | None:
        """The chunk's zlib stream, if we can decode it ourselves. That has a checksum, so HDF5's own is passed over."""
        if not self._can_stream or self._file.has_user_block:  # HDF5's releases disagree on where offsets start
            return None
        found = self._file.dataset(self._path, self.cache_bytes).get_chunk_info_by_coord(origin)
        if found.byte_offset is None or found.filter_mask:
            return None
        return self._file.storage.window(found.byte_offset, found.size)

    def _slabs(self, origin: Shape, lengths: Shape, decode: Decode) -> Iterator[memoryview]:
        """A chunk from start to end, through HDF5."""
        size, step = prod(self._chunk), _TILE_BYTES // self._width
        for start in range(0, size, step):
            for corner, extent in boxes_of_range(self._chunk, start, min(size, start + step)):
                slab = memoryview(bytearray(prod(extent) * self._width))
                inside = tuple(min(n, end - at) for at, n, end in zip(corner, extent, lengths, strict=True))
                if min(inside) > 0:
                    with Scratch(prod(inside) * self._width) as part:
                        decode(tuple(map(add, origin, corner)), inside, part)
                        target = Layout.row_major(extent).box([0] * len(inside), inside)
                        kernels.copy(part, Layout.row_major(inside), slab, target, self._width)
                yield slab
