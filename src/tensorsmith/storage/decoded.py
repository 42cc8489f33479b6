"""Random access to a stream whose size is known: a deflated member of a zip, or bytes that a pickle has as text."""

from __future__ import annotations

import codecs
import threading
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, Self

from zlib_ng import zlib_ng as _zlib_ng

from tensorsmith.base.units import KIB, MIB
from tensorsmith.errors import FormatError
from tensorsmith.storage.base import Storage
from tensorsmith.storage.stream import Stream, fetched_ahead

zlib_ng: Any = _zlib_ng  # its stubs don't have `error` as an exception
_STEP = 256 * KIB
_LEAD = 4 * MIB  # a long skip leaves a bookmark this far before its goal, since a zip is read backwards from its end


class Decoder(Protocol):
    """The part of zlib's decompressor that is needed."""

    @property
    def unconsumed_tail(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...
    def copy(self) -> Self: ...


class Latin1Decoder:
    """Recovers bytes that were taken for Latin-1 text and stored as UTF-8, as pickle protocol 2 does."""

    unconsumed_tail = b""

    def decompress(self, data: bytes, max_length: int, /) -> bytes:
        text = codecs.utf_8_decode(data[: 2 * max_length], "strict", False)[0][:max_length]
        self.unconsumed_tail = data[len(text.encode()) :]
        return text.encode("latin-1")

    def copy(self) -> Latin1Decoder:
        return Latin1Decoder()


class _Bookmark(NamedTuple):
    storage: weakref.ref[Decoded]
    position: int
    encoded_position: int
    decoder: Decoder


# Where recent reads stopped. One list serves all storages, so its memory is bounded.
_bookmarks: deque[_Bookmark] = deque(maxlen=64)
_bookmarks_lock = threading.Lock()


class Decoded(Stream):
    """A read resumes from the nearest bookmark before it, so reading in order decodes everything once."""

    def __init__(self, encoded: Storage, size: int, decoder: type[Latin1Decoder] | None = None) -> None:
        """The bytes are raw deflate, unless another decoder is given."""
        super().__init__(encoded, size)
        self._ahead = fetched_ahead(encoded)
        self._decoder = decoder

    def _nearest(self, offset: int) -> _Bookmark:
        """A read that goes on where another stopped uses up its bookmark, so that it pushes out no other reader's."""
        with _bookmarks_lock:
            marks = [mark for mark in _bookmarks if mark.storage() is self and mark.position <= offset]
            if marks:
                nearest = max(marks, key=lambda mark: mark.position)
                if nearest.position == offset:
                    _bookmarks.remove(nearest)
                return nearest
        fresh = self._decoder() if self._decoder else zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
        return _Bookmark(weakref.ref(self), 0, 0, fresh)

    def _advance(self, mark: _Bookmark, stop: int, out: memoryview | None) -> _Bookmark:
        """Decode from a bookmark up to `stop`, into `out` if it is given."""
        _, position, encoded_position, decoder = mark
        decoder, encoded = decoder.copy(), self._ahead or self._encoded
        while position < stop:
            wanted = min(_STEP, stop - position)
            data = encoded.read(encoded_position, min(wanted + KIB, encoded.size - encoded_position))
            try:
                piece = decoder.decompress(data, wanted)
            except (zlib_ng.error, UnicodeError) as error:
                raise FormatError(f"{self.path}: encoded data is damaged ({error})") from error
            used = len(data) - len(decoder.unconsumed_tail)
            if not piece and not used:
                raise FormatError(f"{self.path}: encoded data ends early, so the file is damaged")
            if out is not None:
                out[position - mark.position :][: len(piece)] = piece
            position, encoded_position = position + len(piece), encoded_position + used
        return _Bookmark(mark.storage, position, encoded_position, decoder)

    def read_runs(self, offsets: Sequence[int], sizes: Sequence[int], out: memoryview) -> None:
        mark = None
        for offset, size in zip(offsets, sizes, strict=True):
            if mark is None or mark.position > offset:
                mark = self._nearest(offset)
            if offset - mark.position > 2 * _LEAD:
                mark = self._advance(mark, offset - _LEAD, None)
                with _bookmarks_lock:
                    _bookmarks.append(mark)
            mark = self._advance(mark, offset, None)
            mark = self._advance(mark, offset + size, out)
            out = out[size:]
        if mark is not None and mark.position < self.size:
            with _bookmarks_lock:
                _bookmarks.append(mark)
        elif self._ahead:
            self._ahead.release(self._ahead.size)
