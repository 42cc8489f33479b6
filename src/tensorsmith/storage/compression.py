"""The ways in which a whole file may be compressed, and a cursor that decodes any of them from front to back."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from copy import copy
from importlib import import_module
from typing import Any, NamedTuple, Protocol

from tensorsmith.base import limits
from tensorsmith.base.extras import require
from tensorsmith.base.units import KIB
from tensorsmith.errors import FormatError
from tensorsmith.storage.base import Storage

_STEP = 128 * KIB  # of input and of output. Both stay in the processor's cache
_LONGEST_MAGIC = 10
_SHORT_MEMBER, _STEPS_OF_A_SHORT_MEMBER = 4 * KIB, 500  # a longer one is bounded by what it expands to
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
_WIDEST_ZSTD_WINDOW = 31  # as a power of two. `zstd --long=31` writes it, and it takes memory only as it fills


class Decompressor(Protocol):
    """What the standard library's decompressors have in common. Each decodes one member of a file."""

    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes | None: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class _Inflater:
    """zlib's decompressor in that form. It is the only one whose state can be copied."""

    def __init__(self, state: Any = None) -> None:
        from zlib_ng import zlib_ng

        self._state: Any = state or zlib_ng.decompressobj(32 + zlib_ng.MAX_WBITS)  # which takes gzip's header or zlib's
        self.needs_input = True

    @property
    def eof(self) -> bool:
        return bool(self._state.eof)

    @property
    def unused_data(self) -> bytes:
        return bytes(self._state.unused_data)

    def decompress(self, data: bytes, max_length: int, /) -> bytes:
        piece: bytes = self._state.decompress(data or self._state.unconsumed_tail, max_length)
        self.needs_input = len(piece) < max_length
        return piece

    def __copy__(self) -> _Inflater:
        twin = _Inflater(self._state.copy())
        twin.needs_input = self.needs_input
        return twin


def _zstd() -> Any:
    zstd = import_module(_ZSTD)
    return zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: _WIDEST_ZSTD_WINDOW})


class Compression(NamedTuple):
    name: str
    magic: bytes  # a pattern
    decompressor: Callable[[], Decompressor]

    @property
    def can_resume(self) -> bool:
        """Whether decoding can go on again and again from a place that it has been at."""
        return self.decompressor is _Inflater


COMPRESSIONS = (
    Compression("gzip", rb"\x1f\x8b\x08", _Inflater),
    Compression("zlib", rb"\x78[\x01\x5e\x9c\xda]", _Inflater),  # joblib's default
    Compression("zstd", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd),  # pzstd starts with a frame to skip
    Compression("xz", rb"\xfd7zXZ\0", lambda: import_module("lzma").LZMADecompressor()),
    Compression("lzma", rb"\x5d\0\0", lambda: import_module("lzma").LZMADecompressor()),
    Compression("bzip2", rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", lambda: import_module("bz2").BZ2Decompressor()),
    Compression("lz4", rb"\x04\x22\x4d\x18", lambda: require("lz4.frame", "lz4", "reading lz4").LZ4FrameDecompressor()),
)


def compression_of(head: bytes) -> Compression | None:
    return next((each for each in COMPRESSIONS if re.match(each.magic, head)), None)


class Cursor:
    """A place in the decoded bytes. The file may have several members, as pigz and `cat` leave, which are joined."""

    def __init__(self, encoded: Storage, compression: Compression, steps: limits.Budget | None = None) -> None:
        self.position = self.encoded_position = self._member_start = 0
        self._encoded, self._compression, self._steps = encoded, compression, steps
        self._decompressor: Decompressor | None = compression.decompressor()  # None at the end

    def __copy__(self) -> Cursor:
        """Only if the compression can resume."""
        twin = Cursor.__new__(Cursor)
        vars(twin).update(vars(self), _decompressor=copy(self._decompressor))
        return twin

    @property
    def holds_input(self) -> bool:
        """Whether a copy would keep some of it, beside its own state."""
        return self._decompressor is None or self._decompressor.eof or not self._decompressor.needs_input

    def read(self, most: int) -> bytes:
        """The next few bytes, or none at the end."""
        while decompressor := self._decompressor:
            if decompressor.eof:
                self.encoded_position -= len(decompressor.unused_data or b"")
                self._decompressor = self._next_member()
            elif piece := self._decode(decompressor, min(most, _STEP)):
                self.position += len(piece)
                return piece
        return b""

    def _input(self, most: int) -> bytes:
        return self._encoded.read(self.encoded_position, min(most, self._encoded.size - self.encoded_position))

    def _decode(self, decompressor: Decompressor, most: int) -> bytes:
        is_starved = decompressor.needs_input
        data = self._input(_STEP) if is_starved else b""
        self.encoded_position += len(data)
        try:
            piece = decompressor.decompress(data, most)
        except MemoryError:
            raise
        except Exception as error:  # each library has its own kind
            raise self._error(f"is damaged ({error})") from error
        if is_starved and not (data or piece or decompressor.eof):
            raise self._error("is truncated")
        return piece

    def _next_member(self) -> Decompressor | None:
        """Zeros may pad a member, in xz and on tape."""
        while (head := self._input(_LONGEST_MAGIC)).startswith(b"\0"):
            padded = self._input(_STEP)
            self.encoded_position += len(padded) - len(padded.lstrip(b"\0"))
        if not head:
            return None
        if not re.match(self._compression.magic, head):
            raise self._error(f"is followed by something else at byte {self.encoded_position:,}")
        if self._steps and self.position - self._member_start < _SHORT_MEMBER:
            self._steps.spend(_STEPS_OF_A_SHORT_MEMBER)
        self._member_start = self.position
        return self._compression.decompressor()

    def _error(self, fault: str) -> FormatError:
        name = self._compression.name
        return FormatError(f"{self._encoded.path}: its {name} data {fault}. If it was downloaded, fetch it again.")
