"""A compressed chunk, which is often a whole array, decoded as it is read.

Reading in order takes only a decoder's window, and the decoder is *parked* between reads. An array that is cut into
columns has one for each column. If those are too many, or a read goes backwards, the chunk is decoded into a temporary
file, where it is held until its last element is read. So no order of reading decodes it over and over.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from zlib_ng import zlib_ng

from tensorsmith.base import extras, limits
from tensorsmith.base.units import KIB, MIB
from tensorsmith.dtype import DTYPES, DType
from tensorsmith.errors import FormatError
from tensorsmith.formats.hdf5 import held
from tensorsmith.sources.source import Source
from tensorsmith.sources.stored import Stored
from tensorsmith.storage.base import Storage

CODECS = ("zstd", "gzip", "zlib")

_STEP = 256 * KIB
_ANY_DEFLATE_HEADER = 32 + zlib_ng.MAX_WBITS
# Of all parked decoders together. At Orbax's levels, zstd's window has at most 2 MiB.
_PARKED_BYTES = 40 * MIB
_LARGEST_WINDOW = 2 * MIB
_DECODER_BYTES = 3 * _STEP  # besides its window


class _Stream:
    """The decoded bytes, from their start."""

    def __init__(self, encoded: Storage, codec: str) -> None:
        self.position = 0
        self._encoded, self._encoded_position = encoded, 0
        if encoded.network and not encoded.sequential:
            from tensorsmith.storage.read_ahead import ReadAhead

            self._encoded = ReadAhead(encoded)
        self._is_zstd = codec == "zstd"
        if self._is_zstd:
            module = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
            library = extras.require(module, "orbax", f"{encoded.path}: reading zstd")
            self._decoder, self._failure = library.ZstdDecompressor(), library.ZstdError
        else:
            self._decoder, self._failure = zlib_ng.decompressobj(_ANY_DEFLATE_HEADER), zlib_ng.error

    def damaged(self, cause: object) -> FormatError:
        return FormatError(
            f"{self._encoded.path}: a compressed chunk is damaged ({cause}). If it was downloaded, fetch it again."
        )

    def _more(self) -> bytes:
        size = min(_STEP, self._encoded.size - self._encoded_position)
        self._encoded_position += size
        return self._encoded.read(self._encoded_position - size, size) if size else b""

    def read(self, most: int) -> bytes:
        """Empty only at the end."""
        decoder: Any = self._decoder
        while not decoder.eof:
            # zstd's decoder keeps the input that it hasn't used, and zlib's hands it back.
            has_input = self._is_zstd and not decoder.needs_input
            data = b"" if has_input else getattr(decoder, "unconsumed_tail", b"") or self._more()
            try:
                piece: bytes = decoder.decompress(data, min(most, _STEP))
            except self._failure as error:
                raise self.damaged(error) from error
            if piece:
                self.position += len(piece)
                return piece
            if not (data or has_input or decoder.eof):
                raise self.damaged("it ends early")
        return b""

    def pieces(self, stop: int, size: int) -> Iterator[bytes]:
        """Up to `stop`, of the `size` bytes that it must have."""
        while self.position < stop:
            piece = self.read(stop - self.position)
            if not piece:
                raise self.damaged("it is shorter than its shape")
            if self.position == size and self.read(1):  # which checks its checksum too, if it has one
                raise self.damaged("it is longer than its shape")
            yield piece


def charge(encoded: Storage, budget: limits.Budget) -> None:
    """Spend what some zstd data decodes to."""
    stream = _Stream(encoded, "zstd")
    while piece := stream.read(_STEP):
        budget.spend(len(piece))


class _Parked:
    """The streams that wait for their next read, the latest last."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._streams: OrderedDict[Compressed, _Stream] = OrderedDict()
        self._nbytes = 0

    def take(self, chunk: Compressed) -> _Stream | None:
        with self._lock:
            self._nbytes -= chunk.decoder_bytes if chunk in self._streams else 0
            return self._streams.pop(chunk, None)

    def add(self, chunk: Compressed, stream: _Stream) -> None:
        with self._lock:
            self._nbytes += 0 if chunk in self._streams else chunk.decoder_bytes
            self._streams[chunk] = stream
            while self._nbytes > _PARKED_BYTES:
                self._nbytes -= self._streams.popitem(last=False)[0].decoder_bytes

    def release_all(self, owner: Owner) -> None:
        with self._lock:
            for chunk in [chunk for chunk in self._streams if chunk.owner is owner]:
                del self._streams[chunk]
                self._nbytes -= chunk.decoder_bytes


_by_process: dict[int, _Parked] = {}  # a forked child could find its parent's lock taken


def _parked() -> _Parked:
    process = os.getpid()
    return _by_process.get(process) or _by_process.setdefault(process, _Parked())


class Owner:
    """Stands for a checkpoint, and frees what its chunks hold when that is closed."""

    def __init__(self) -> None:
        self.numbers = count()  # of its chunks

    def close(self) -> None:
        _parked().release_all(self)
        held.store().release_all(self)


class Compressed(Source):
    __slots__ = ("_codec", "_encoded", "_is_begun", "_nbytes", "_number", "owner")

    def __init__(self, encoded: Storage, codec: str, dtype: DType, size: int, owner: Owner) -> None:
        super().__init__(dtype)
        self.owner = owner
        self._encoded, self._codec, self._nbytes = encoded, codec, dtype.nbytes(size)
        self._number = next(owner.numbers)
        self._is_begun = False

    @property
    def decoder_bytes(self) -> int:
        return _DECODER_BYTES + min(self._nbytes, _LARGEST_WINDOW)

    @property
    def inputs(self) -> Sequence[Source]:
        return (Stored(self._encoded, DTYPES["uint8"]),)

    @property
    def problem(self) -> None:
        return None

    @property
    def sequential(self) -> Storage:
        return self._encoded.sequential or self._encoded

    def read_runs(self, starts: Sequence[int], counts: Sequence[int], out: memoryview) -> None:
        offsets, sizes = self.dtype.each_nbytes(starts), self.dtype.each_nbytes(counts)
        stream = _parked().take(self)
        for number, (offset, size) in enumerate(zip(offsets, sizes, strict=True)):
            if stream is None or stream.position > offset:
                if offset and self._is_begun:
                    self._read_held(offsets[number:], sizes[number:], out)
                    return
                stream, self._is_begun = _Stream(self._encoded, self._codec), True
            for _ in stream.pieces(offset, self._nbytes):
                pass
            for piece in stream.pieces(offset + size, self._nbytes):
                out[: len(piece)] = piece
                out = out[len(piece) :]
        if stream and stream.position < self._nbytes:
            _parked().add(self, stream)

    def _read_held(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        store, key = held.store(), held.Key(self.owner, b"", (self._number,))
        with store.lock:
            tile = store.get(key)
            if tile is None:
                pieces = _Stream(self._encoded, self._codec).pieces(self._nbytes, self._nbytes)
                tile = store.add_large(key, pieces, self._nbytes, self._nbytes, is_shuffled=False)
            assert isinstance(tile.content, Storage), "a large tile is in the temporary file"
            tile.content.read_runs(offsets, sizes, out)
            if offsets[-1] + sizes[-1] == self._nbytes:
                store.release(key)
