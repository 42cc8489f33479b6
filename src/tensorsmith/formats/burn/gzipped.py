"""A Burn file's content, whether or not gzip is wrapped around it."""

from __future__ import annotations

import zlib

from tensorsmith.base.limits import Limit
from tensorsmith.base.units import KIB
from tensorsmith.formats.base import Input
from tensorsmith.storage.base import Storage

_MAGIC = b"\x1f\x8b"
_GZIP_WINDOW = 16 + zlib.MAX_WBITS
_STEP = 256 * KIB
_HEADER_CRC, _EXTRA, _NAME, _COMMENT = 2, 4, 8, 16


def head(source: Input) -> bytes:
    """Empty for gzip that doesn't unpack, which we have no reason to take for Burn's."""
    if not source.head.startswith(_MAGIC):
        return source.head
    try:
        return zlib.decompressobj(_GZIP_WINDOW).decompress(source.head, KIB)
    except zlib.error:
        return b""


def content(source: Input, limit: Limit | None = None) -> Storage:
    """`limit` bounds the unpacked size."""
    if not source.head.startswith(_MAGIC):
        if limit:
            limit.check(source.storage.size, source.path)
        return source.storage
    from tensorsmith.storage.decoded import Decoded

    size, start = _measure(source, limit), _deflate_start(source.head)
    return Decoded(source.storage.window(start, source.storage.size - start), size)


def _measure(source: Input, limit: Limit | None) -> int:
    """Unpack it all once: the trailer has the size only modulo 4 GiB, and zlib checks the CRC on the way."""
    decoder, file, size = zlib.decompressobj(_GZIP_WINDOW), source.storage.as_file(), 0
    while not decoder.eof:
        data = decoder.unconsumed_tail or file.read(_STEP)
        try:
            piece = decoder.decompress(data, _STEP)
        except zlib.error as error:
            raise source.error(f"its gzip data is damaged ({error}). If it was downloaded, fetch it again.") from error
        if not data and not piece:
            raise source.error("its gzip data is truncated. If it was downloaded, fetch it again.")
        size += len(piece)
        if limit:
            limit.check(size, source.path)
    if decoder.unused_data or file.read(1):
        raise source.error("more follows its first gzip member. Unpack it first.")
    return size


def _deflate_start(header: bytes) -> int:
    flags, position = header[3], 10
    if flags & _EXTRA:
        position += 2 + int.from_bytes(header[10:12], "little")
    for field in (_NAME, _COMMENT):
        if flags & field:
            position = header.index(0, position) + 1
    return position + (2 if flags & _HEADER_CRC else 0)
